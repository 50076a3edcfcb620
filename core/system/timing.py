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
        """Return the seconds per phase since the last drain, and reset them."""
        seconds = dict(self._seconds)
        self._seconds.clear()
        return seconds


def shares_of(phase_seconds: dict[str, float], role: str) -> dict[str, float]:
    """Return each phase's share of a role's time after start-up, largest first, from seconds by `role/phase`."""
    prefix = f"{role}/"
    own = {name.removeprefix(prefix): time for name, time in phase_seconds.items() if name.startswith(prefix) and time}
    own.pop("start-up", None)
    return {phase: own[phase] / sum(own.values()) for phase in sorted(own, key=own.__getitem__, reverse=True)}
