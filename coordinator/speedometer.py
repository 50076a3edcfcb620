"""Measures how fast a collector steps its envs, from the totals in its messages."""

from collections import deque

_WINDOW_SECONDS = 5.0
_HEARTBEAT_SECONDS = 3.0
"""New totals that are further apart than this tell of a slow env."""


class Speedometer:
    def __init__(self) -> None:
        self._totals: deque[tuple[float, int]] = deque()
        """Each new total of the last seconds, and the one before those, with the time at which it was first heard."""

    def record(self, now: float, total: int) -> None:
        totals = self._totals
        if not totals or total > totals[-1][1]:
            totals.append((now, total))
        while len(totals) > 2 and totals[-1][0] - totals[1][0] >= _WINDOW_SECONDS:
            totals.popleft()

    def steps_per_second(self, now: float) -> float:
        """Return the speed of the last seconds, or 0 if the next step is overdue even for a slow env."""
        if len(self._totals) < 2:
            return 0
        (start, first), (before, _), (end, last) = self._totals[0], self._totals[-2], self._totals[-1]
        is_overdue = now - end > _WINDOW_SECONDS + 2 * max(0, end - before - _HEARTBEAT_SECONDS)
        return 0 if is_overdue or end == start else (last - first) / (end - start)
