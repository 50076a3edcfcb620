"""How Muster grows: with collectors, with workers on one coordinator, with a run's length, and with an image replay.

python -m benchmarks.scale [ROW ...]

Run it on an idle machine. Each row is real runs, and its figures replace those in benchmarks/results/scale.json.
"""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

from benchmarks import swarm
from benchmarks.scale_envs import FRAME_SHAPE
from muster.core.data.folder import RunFolder, read_json, write_json
from muster.core.http.server import allow_many_connections
from muster.core.http.token import read_token
from muster.core.system.errors import MusterError
from muster.core.system.processes import kill_tree
from muster.entry.launch.remote import find_status

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "scale.json"
MEGABYTE = 1e6
REPLY_LIMIT_MS = 250

Json = dict[str, Any]


# Real runs


@contextmanager
def started(command: str, config: Json, *options: str) -> Iterator[tuple[psutil.Popen, RunFolder]]:
    with tempfile.TemporaryDirectory(prefix="muster-scale-") as scratch:
        path, folder = Path(scratch, "scale_config.py"), Path(scratch, "run")
        path.write_text(f"config = {config!r}\n")
        process = psutil.Popen(
            [sys.executable, "-m", "muster.entry", command, path, "--dir", folder, *options],
            env=os.environ | {"PYTHONPATH": str(ROOT)},
            stdout=subprocess.DEVNULL,
        )
        try:
            yield process, RunFolder(folder)
        finally:
            if process.poll() is None:
                kill_tree(process.pid)
                process.wait()


def finish(process: psutil.Popen, folder: RunFolder) -> Json:
    if process.wait():
        raise MusterError(f"A run ended with status {process.returncode}.")
    return read_json(folder.summary)


class Sample(NamedTuple):
    env_steps: int
    memory: dict[str, int]
    """Resident bytes, by the name of each process."""
    folder_bytes: int
    """Apart from the metrics."""


def samples_of(process: psutil.Popen, folder: RunFolder) -> Iterator[Sample]:
    """A few a second, while it trains."""
    while process.poll() is None:
        time.sleep(0.25)
        with suppress(MusterError, psutil.Error, FileNotFoundError):  # not up yet, or a file has just gone
            status, client = find_status(str(folder.path))
            pids = {"coordinator": status.pid} | {worker.name: worker.pid for worker in status.workers}
            files = (path for path in folder.path.rglob("*") if path.is_file())
            kept = (path for path in files if path != folder.metrics and path.parent != folder.tensorboard)
            if client and status.phase == "running" and status.version > 0:
                memory = {name: psutil.Process(pid).memory_info().rss for name, pid in pids.items()}
                yield Sample(status.env_steps, memory, sum(path.stat().st_size for path in kept))


# The rows


def many_collectors(count: int = 128, batches: int = 12) -> Json:
    """PPO, with one sleeping env in each collector and 32 steps of each in a batch."""

    def speed(collectors: int) -> tuple[float, float]:
        config = dict(
            env=dict(factory="benchmarks.scale_envs:Sleepy"),
            policy=dict(type="ppo", collect=dict(steps=32 * collectors), eval=dict(every_steps=None)),
            stop=dict(env_steps=32 * collectors * batches),
            system=dict(collectors=collectors, envs_per_collector=1),
        )
        with started("run", config) as (process, folder):
            summary = finish(process, folder)
            _, first, *_, last = map(json.loads, folder.metrics.read_text().splitlines())
        steady = (last["env_steps"] - first["env_steps"]) / (last["seconds"] - first["seconds"])
        return steady, summary["steps_per_second"]

    (one, whole_one), (many, whole_many) = speed(1), speed(count)
    return {
        "collectors": count,
        "steps_per_second": [round(one, 1), round(many, 1)],  # from the second batch on, when all have started
        "share_of_linear": round(many / (count * one), 3),
        "share_with_start": round(whole_many / (count * whole_one), 3),
    }


def many_workers(counts: Iterable[int] = (600, 750, 1000, 1500, 2000), seconds: float = 10) -> Json:
    """One coordinator under more and more workers, until it no longer keeps up."""
    allow_many_connections()
    levels = []
    for count in counts:
        config = dict(
            env=dict(id="CartPole-v1"),
            policy=dict(type="ppo", collect=dict(steps=swarm.TASK_STEPS * count), eval=dict(every_steps=None)),
            system=dict(collectors=count, envs_per_collector=1),
        )
        with started("coordinator", config, "--port=0") as (process, folder):
            levels.append(asyncio.run(_load(process, folder, count, seconds)))
        if not holds(levels[-1]):
            break
    return {"levels": levels}


async def _load(coordinator: psutil.Popen, folder: RunFolder, count: int, seconds: float) -> Json:
    while not folder.status.exists():
        if coordinator.poll() is not None:
            raise MusterError("The coordinator did not start.")
        await asyncio.sleep(0.1)
    workers = swarm.Swarm(read_json(folder.address)["url"], str(read_token(folder.path)), folder.path)
    await workers.start(count)
    await asyncio.sleep(3 * swarm.TASK_SECONDS)

    workers.reply_seconds, workers.requests = [], 0
    cpu_before, began = sum(coordinator.cpu_times()[:2]), time.monotonic()
    await asyncio.sleep(seconds)
    cpu_seconds, seconds = sum(coordinator.cpu_times()[:2]) - cpu_before, time.monotonic() - began
    await workers.stop()
    median, slow = 1000 * np.percentile(workers.reply_seconds or [seconds], [50, 99])
    return {
        "workers": count,
        "tasks_per_second": round(len(workers.reply_seconds) / seconds),
        "lost_leases": workers.lost,
        "median_ms": round(float(median), 1),
        "p99_ms": round(float(slow), 1),
        "cpu_share": round(cpu_seconds / seconds, 2),
        "cpu_ms_per_request": round(1000 * cpu_seconds / workers.requests, 2),
    }


def holds(level: Json) -> bool:
    return not level["lost_leases"] and level["p99_ms"] < REPLY_LIMIT_MS


def long_run(usual_steps: int = 100_000) -> Json:
    """PPO on CartPole for ten times its usual length. Each pair is the peak in the first tenth, and in the whole."""
    config = dict(
        env=dict(id="CartPole-v1"),
        policy=dict(type="ppo", collect=dict(steps=2048), learn=dict(epochs=4, batch_size=256)),
        stop=dict(env_steps=10 * usual_steps),
        checkpoint=dict(every_seconds=None, every_updates=320),  # several in the first tenth, on any machine
        system=dict(collectors=1, envs_per_collector=32),
    )
    with started("run", config) as (process, folder):
        samples = list(samples_of(process, folder))
        finish(process, folder)
    spans = [sample for sample in samples if sample.env_steps <= usual_steps], samples

    def peaks(size: Callable[[Sample], int]) -> list[float]:
        return [round(max(map(size, span)) / MEGABYTE, 1) for span in spans]

    return {
        "env_steps": 10 * usual_steps,
        "memory_mb": {name: peaks(lambda sample, name=name: sample.memory.get(name, 0)) for name in samples[-1].memory},
        "folder_mb": peaks(lambda sample: sample.folder_bytes),
    }


def image_replay(steps: int = 20_000, round_steps: int = 128) -> Json:
    """DQN on stacks of four frames: what a step adds to the learner's memory, the replay's files and a fragment."""
    config = dict(
        env=dict(factory="benchmarks.scale_envs:Static"),
        policy=dict(
            type="dqn",
            preprocess=[dict(type="stack", size=4)],
            model=dict(hidden=[32]),
            collect=dict(steps=round_steps, warmup_steps=round_steps),
            learn=dict(batch_size=8, updates_per_step=1 / round_steps, replay=dict(size=2 * steps)),
            eval=dict(every_steps=None),
        ),
        stop=dict(env_steps=steps),
        checkpoint=dict(every_seconds=3600),
        system=dict(collectors=1, envs_per_collector=8),
    )
    with started("run", config) as (process, folder):
        samples = [sample for sample in samples_of(process, folder) if sample.env_steps > steps / 10]
        version = finish(process, folder)["version"]
        stored = sum(path.stat().st_size for path in folder.path.glob(f"checkpoints/*-v{version}-*"))
        sent = statistics.mean(path.stat().st_size / round_steps for path in folder.path.glob("fragments/*"))
    in_memory = statistics.linear_regression(*zip(*((s.env_steps, s.memory["learner"]) for s in samples), strict=True))
    frame_bytes = int(np.prod(FRAME_SHAPE))
    return {
        "env_steps": steps,
        "in_memory": round(in_memory.slope / frame_bytes, 3),
        "in_checkpoint": round(stored / steps / frame_bytes, 3),
        "in_fragment": round(sent / frame_bytes, 3),
    }


# Their verdicts


def _judge_collectors(row: Json) -> tuple[str, bool]:
    one, many = row["steps_per_second"]
    shares = f"{row['share_of_linear']:.0%} of linear, or {row['share_with_start']:.0%} with the start"
    return f"{many:,.0f} steps/s against {one:.1f}: {shares}", row["share_of_linear"] >= 0.85


def _judge_workers(row: Json) -> tuple[str, bool]:
    texts = (
        f"{level['workers']:,} workers: {level['lost_leases']} lost, 99% in {level['p99_ms']:,.0f} ms, "
        f"{level['cpu_share']:.0%} of a core"
        for level in row["levels"]
    )
    return "; ".join(texts), holds(row["levels"][0])


def _judge_length(row: Json) -> tuple[str, bool]:
    growth, (early, late) = max(late / early for early, late in row["memory_mb"].values()) - 1, row["folder_mb"]
    text = f"No role's memory grew by more than {growth:.1%}. The folder peaked at {early} MB, then at {late} MB"
    return text, growth <= 0.1 and late <= 1.5 * early


def _judge_replay(row: Json) -> tuple[str, bool]:
    places = {"in_memory": "memory", "in_checkpoint": "a checkpoint", "in_fragment": "a fragment"}
    text = ", ".join(f"{row[key]:.2f} times in {place}" for key, place in places.items())
    return text, max(row[key] for key in places) <= 1.2


class Row(NamedTuple):
    measure: Callable[[], Json]
    judge: Callable[[Json], tuple[str, bool]]
    case: str
    target: str


ROWS = {
    "collectors": Row(
        many_collectors, _judge_collectors, "128 collectors against 1, on an env that sleeps 50 ms", "85% of linear"
    ),
    "workers": Row(
        many_workers,
        _judge_workers,
        "600 protocol-only workers and up, one task a second each",
        f"No lost lease, and 99% of replies in {REPLY_LIMIT_MS} ms",
    ),
    "length": Row(long_run, _judge_length, "Ten times the usual run length", "Memory within 10%, a bounded folder"),
    "replay": Row(image_replay, _judge_replay, "Stacks of four frames", "1.2 times the raw frames' bytes"),
}


def table(results: Json) -> str:
    lines = ["| Case | Measured |", "|---|---|"]
    for name, row in ROWS.items():
        if name in results:
            lines.append(f"| {row.case} | {row.judge(results[name])[0]} |")
    return "\n".join(lines)


def run(names: Iterable[str] = ROWS) -> Json:
    """Measure these rows, and return all that are recorded."""
    for name in names:
        figures = ROWS[name].measure()
        print(f"{name}: {json.dumps(figures)}", flush=True)
        if not ROWS[name].judge(figures)[1]:
            print(f"{name} misses its target: {ROWS[name].target}.")
        write_json(RESULTS, read_json(RESULTS) | {name: figures})
    return read_json(RESULTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    names = parser.parse_args().rows
    if unknown := set(names) - set(ROWS):
        parser.error(f"There is no row {', '.join(unknown)}. Choose from {', '.join(ROWS)}.")
    print(table(run(names)))


if __name__ == "__main__":
    main()
