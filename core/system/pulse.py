"""Lets a parent see that its child process has stopped running, whether it is suspended or stuck with the GIL."""

import threading
import time
from typing import Any

import psutil

_BEAT_SECONDS = 0.1
_BEATS, _LEASE = 0, 1

_own: Any = [0.0, 0.0]
"""In a watched child, the memory that it shares with its parent."""


def start_beating(shared: Any) -> None:
    """In the child: start a thread that counts beats in the memory that is shared with the parent."""
    global _own
    _own = shared

    def beat() -> None:
        while True:
            shared[_BEATS] += 1
            time.sleep(_BEAT_SECONDS)

    threading.Thread(target=beat, name="pulse", daemon=True).start()


def hold_to(lease_seconds: float) -> None:
    """In the child: set the silence after which it counts as stuck. 0 allows any, as an import may keep the GIL."""
    _own[_LEASE] = lease_seconds


class Pulse:
    """The parent's view of one child's beats."""

    def __init__(self, context: Any, lease_seconds: float) -> None:
        self.shared = context.RawArray("d", 2)
        self.lease_seconds = lease_seconds
        self._beats, self._silence, self._looked_at = 0.0, 0.0, time.monotonic()

    def has_stopped(self, pid: int, leases: int) -> bool:
        """Return whether the child has been silent for this many leases.

        Call it often. A long gap between calls counts for little, as the whole machine may have been asleep.
        """
        beats, lease = self.shared
        self.lease_seconds = lease or self.lease_seconds
        now = time.monotonic()
        if beats == self._beats and (lease or _is_suspended(pid)):
            self._silence += min(now - self._looked_at, self.lease_seconds / 4)
        else:
            self._silence = 0.0
        self._beats, self._looked_at = beats, now
        return self._silence > leases * self.lease_seconds


def _is_suspended(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.Error:
        return False
