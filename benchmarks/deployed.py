"""Measures a step of a trained policy, as a loaded agent and as C, alone and beside a busy process for each core.

python -m benchmarks.deployed POLICY_OR_DIR...

Each policy needs a plain float observation and no mask, and must not sample. It needs gcc and `size`.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from muster.entry import export
from muster.policy import load
from muster.policy.runtime.cores import available_cores
from muster.policy.runtime.snapshot import Snapshot

SECONDS = 1.0
TIMER = r"""
#include <stdio.h>
#include <time.h>
#include "policy.h"

int main(void) {
    enum { STEPS = 20000 };
    policy_memory memory;
    policy_input input;
    policy_output output;
    const int size = sizeof input.observation / sizeof input.observation[0];
    policy_reset(&memory);
    const clock_t start = clock();
    for (int step = 0; step < STEPS; ++step) {
        for (int i = 0; i < size; ++i) input.observation[i] = (float)((step * 7 + i * 3) % 21 - 10) / 20;
        if (policy_step(&memory, &input, &output) != POLICY_OK) return 1;
    }
    printf("%f %zu %lu", 1e6 * (double)(clock() - start) / CLOCKS_PER_SEC / STEPS, sizeof memory, POLICY_STACK_BYTES);
}
"""


def act_microseconds(path: Path) -> float:
    """The mean, since a busy machine shows in the slow calls."""
    agent, (space,) = load(path), Snapshot.read(path).spaces.observation.values()
    observation, times = np.full(space.shape, 0.1, space.dtype), []
    agent.act(observation)
    end = time.perf_counter() + SECONDS
    while (start := time.perf_counter()) < end:
        agent.act(observation)
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.mean(times)


@contextmanager
def busy_cores() -> Iterator[None]:
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    others = [subprocess.Popen(spin, stdout=subprocess.PIPE) for _ in range(available_cores())]
    try:
        for other in others:
            other.stdout.readline()
        yield
    finally:
        for other in others:
            other.kill()
            other.communicate()


def in_c(path: Path) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:

        def run(*command: str) -> list[str]:
            return subprocess.check_output(command, cwd=folder, text=True).split()

        export(path, Path(folder, "policy.c"))
        Path(folder, "timer.c").write_text(TIMER)
        run("gcc", "-std=c99", "-O2", "-c", "policy.c")
        run("gcc", "-std=c99", "-O2", "timer.c", "policy.o", "-lm", "-o", "timer")
        microseconds, memory, stack = run("./timer")
        sizes = (run("size", "policy.o")[6], memory, stack)
    return [f"{float(microseconds):.1f}", *(f"{int(size):,}" for size in sizes)]


def main(paths: list[Path]) -> None:
    print("| Policy | `act`, µs | Busy | Busy, with torch's pool | C, µs | Code and weights, bytes | Memory | Stack |")
    print("|---" * 8 + "|")
    for path in paths:
        times = [act_microseconds(path)]
        with busy_cores():
            times.append(act_microseconds(path))
            with patch("muster.policy.runtime.thread_pool._SMALL", 0):
                times.append(act_microseconds(path))
        cells = [f"`{Snapshot.read(path).config['name']}`", *(f"{each:,.0f}" for each in times), *in_c(path)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(list(map(Path, sys.argv[1:])))
