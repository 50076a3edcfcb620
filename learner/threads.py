"""Gives a learner a thread for each core that the rest of the machine leaves idle."""

import math
import time

import psutil
import torch

from muster.policy.runtime.cores import MAX_THREADS, available_cores

_WINDOW_SECONDS = 0.5
_SPARE_LOAD = 0.5
"""The most load from other processes on a core that counts as idle. One thread on a busy core delays all the others."""


class IdleCores:
    def __init__(self) -> None:
        """Start measuring the load. torch's current number of threads is the least that will be set."""
        self._least, self._cores = torch.get_num_threads(), available_cores()
        self._since, self._others_before = time.monotonic(), _others_seconds()

    def adjust_threads(self) -> None:
        """Set torch's threads from the load since the last adjustment. Call it between lessons."""
        now = time.monotonic()
        if now - self._since < _WINDOW_SECONDS:
            return
        others = _others_seconds()
        idle = self._cores - (others - self._others_before) / (now - self._since)
        self._since, self._others_before = now, others
        threads = max(self._least, min(math.floor(idle + _SPARE_LOAD), self._cores, MAX_THREADS))
        if threads != torch.get_num_threads():  # setting it makes torch rebuild its pool
            torch.set_num_threads(threads)


def _others_seconds() -> float:
    """Return the CPU time of other processes on the cores that this one may run on. On macOS those are all cores."""
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    busy = sum(each.user + each.system + getattr(each, "nice", 0) for core, each in enumerate(times) if core in allowed)
    return float(busy - time.process_time())
