"""Adds up where a worker's time goes."""

import time
from collections import defaultdict


class Stopwatch:
    """`lap(phase)` charges the time since the last lap to that phase."""

    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        now = time.perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now

    def drain(self) -> dict[str, float]:
        """The seconds per phase since the last drain."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds
