"""Measures the dashboard on a live coordinator whose metrics file is long.

python -m benchmarks.dashboard [ROWS]
"""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import requests

from muster.coordinator import dashboard
from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.http.token import viewing_key
from muster.core.protocol.messages import Heartbeat, Join, Leave

PPO_METRICS = """episode_return episode_length policy_loss value_loss entropy kl clip_fraction lag_kl explained_variance
gradient_norm learning_rate clip_ratio entropy_weight seconds/collector/waiting seconds/collector/transfer
seconds/collector/acting seconds/collector/env seconds/learner/waiting seconds/learner/transfer
seconds/learner/learning""".split()  # noqa: SIM905


def write_rows(path: Path, count: int) -> None:
    """Made-up rows, as wide as PPO's."""
    ends = [json.dumps({name: random.random() for name in PPO_METRICS})[1:] for _ in range(1000)]
    with path.open("a") as file:
        for n in range(count):
            counters = f'"env_steps": {512 * n}, "seconds": {n / 8}, "version": {n}, "updates": {20 * n}, "lag": 1'
            file.write(f'{{"kind": "learn", {counters}, {ends[n % len(ends)]}\n')


def timed(action: Callable[[], object], is_over: Callable[[list[float]], bool]) -> str:
    times: list[float] = []
    while not is_over(times):
        start = time.perf_counter()
        action()
        times.append(1000 * (time.perf_counter() - start))
        time.sleep(0.05)
    return f"median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms of {len(times)}"


def measure(process: psutil.Process, url: str, folder: RunFolder) -> None:
    client, page = Client(url, folder.path, patience_seconds=30), requests.Session()
    page.trust_env = False
    worker = client.join(Join(role="learner", name="pulse", host="here", pid=1)).worker
    state = page.get(dashboard.link(url, viewing_key(client.token))).url + "state"

    def beat() -> None:
        client.heartbeat(Heartbeat(worker=worker))

    def catch_up() -> None:
        while page.get(state).json()["share_read"] < 1:
            time.sleep(0.01)

    print(f"Heartbeats with no page open: {timed(beat, lambda times: len(times) == 100)}")
    memory, cpu, start = process.memory_info().rss, sum(process.cpu_times()[:2]), time.perf_counter()
    page.get(state)
    print(f"First curves: {time.perf_counter() - start:.1f} s")
    (reader := threading.Thread(target=catch_up)).start()
    print(f"Heartbeats during the first read: {timed(beat, lambda times: bool(times) and not reader.is_alive())}")
    print(f"First read: {time.perf_counter() - start:.1f} s, {sum(process.cpu_times()[:2]) - cpu:.1f} s of CPU")
    client.leave(Leave(worker=worker))
    updates = timed(lambda: page.get(state), lambda times: len(times) == 50)
    print(f"Later updates: {updates}, {len(page.get(state).content) / 1e3:.0f} kB each")
    print(f"The coordinator grew by {(process.memory_info().rss - memory) / 1e6:.0f} MB")


def main() -> None:
    rows = int(sys.argv[1]) if sys.argv[1:] else 1_000_000
    with tempfile.TemporaryDirectory() as scratch:
        folder = RunFolder(Path(scratch, "run"))
        arguments = ["coordinator", "cartpole_ppo", "--port", "0", "--dir", str(folder.path)]
        with psutil.Popen([sys.executable, "-m", "muster.entry", *arguments], stdout=subprocess.PIPE, text=True) as run:
            try:
                url = next(line.split()[-1] for line in run.stdout if "--coordinator" in line)
                write_rows(folder.metrics, rows)
                print(f"{rows:,} rows, {folder.metrics.stat().st_size / 1e6:.0f} MB")
                measure(run, url, folder)
            finally:
                run.terminate()


if __name__ == "__main__":
    main()
