"""The time as a coordinator counts it."""

import time

_LONGEST_TICK_SECONDS = 1.25


class Clock:
    """A monotonic clock that skips this process's pauses, so that a machine's sleep does not expire leases."""

    def __init__(self, lease_seconds: float) -> None:
        self._pause_seconds = max(_LONGEST_TICK_SECONDS, lease_seconds / 2)
        self._read_at = self._now = time.monotonic()

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if self._read_at - before < self._pause_seconds:
            self._now += self._read_at - before
        return self._now
