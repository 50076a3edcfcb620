"""How a contender's process is told what to run, and what it answers: `python -m MODULE WORKLOAD SEED ROUNDS`."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads import WORKLOADS, Workload

RESULT_FILE = "result.json"


class Measured(NamedTuple):
    """Counted by the contender itself. Start-up is in none of the times."""

    env_steps: int
    updates: int
    seconds: float
    curve: list[tuple[float, float]]
    """Seconds, and the mean return of the training episodes that ended just before."""


def answer(measure: Callable[[Workload, int, int], Measured]) -> None:
    name, seed, rounds = sys.argv[1:4]
    Path(RESULT_FILE).write_text(json.dumps(measure(WORKLOADS[name], int(seed), int(rounds))))
