"""Lets a learner use the cores that collectors leave idle, for as long as that makes the run faster."""

import logging
import math
import time
from typing import NamedTuple

import psutil
import torch

from muster.policy.runtime.cores import MAX_THREADS, available_cores

log = logging.getLogger(__name__)

_WINDOW_SECONDS = 0.4
_MARGIN = 1.1
"""The speed-up that more threads must give, since they take cores from other programs."""
_FEWEST_WINDOWS, _MOST_WINDOWS = 16, 256
"""Bounds on the number of windows between two trials."""
_LEAST_BUSY, _LEAST_SPARE, _ALWAYS_SPARE = 0.8, 0.4, 0.9
"""Shares of a window. Under the first two, more threads are not tried. From the third, they need not wait."""
_LOOK_SECONDS, _SPARE_NOW = 0.04, 0.7
"""The length of a short measurement, and the spare share that it must show. Idle time is counted coarsely."""


class Load(NamedTuple):
    """How the cores were used during a measurement."""

    busy: float
    """The learner's CPU time, as a share of the time that passed."""
    spare: float
    """The share of the time in which the cores beyond the learner's own had nothing else to do."""


class Meter:
    def __init__(self, threads: int, cores: int) -> None:
        self._threads, self._other_cores = threads, max(1, cores - threads)
        self.since, self._own, self._idle = time.monotonic(), time.process_time(), _idle_seconds()

    def read(self) -> Load:
        """Return the load since the meter was made."""
        seconds = time.monotonic() - self.since
        own, idle = (time.process_time() - self._own) / seconds, (_idle_seconds() - self._idle) / seconds
        return Load(own, (idle + max(0.0, own - self._threads)) / self._other_cores)


def _idle_seconds() -> float:
    """Return the idle time of the cores that this process may run on. On macOS that is all of them."""
    times, process = psutil.cpu_times(percpu=True), psutil.Process()
    allowed = process.cpu_affinity() if hasattr(process, "cpu_affinity") else range(len(times))
    return float(sum(each.idle for core, each in enumerate(times) if core in allowed))


class ThreadTuner:
    """Chooses the learner's number of threads. Extra ones join a lesson once the collectors have gone idle.

    A trial shows whether that pays: for one window it does the opposite, and counts updates over the time from lesson
    to lesson, so what more threads take from collectors counts too. Trials that change nothing become rarer.
    """

    def __init__(self, *, is_on: bool) -> None:
        self._few, self._cores = torch.get_num_threads(), available_cores()
        self._many = max(self._few, min(self._cores, MAX_THREADS))
        self._is_on = self._uses_many = is_on and self._many > self._few
        self._waits, self._began = True, -math.inf
        self._look: Meter | None = None
        self._window: Meter | None = None
        self._updates = 0
        self._rate_before: float | None = None
        """Updates per second before the current trial, or None outside a trial."""
        self._pause = self._windows_left = _FEWEST_WINDOWS

    def before_lesson(self) -> None:
        if self._is_on:
            _use(self._many if self._uses_many and not self._waits else self._few)
            began, self._began = self._began, time.monotonic()
            is_long = self._began - began >= _LOOK_SECONDS
            self._look = self._meter() if self._uses_many and self._waits and is_long else None

    def after_update(self) -> None:
        if self._look is not None and time.monotonic() - self._look.since >= _LOOK_SECONDS:
            self._look = None if self._look.read().spare >= _SPARE_NOW else self._meter()
            _use(self._many if self._look is None else self._few)

    def after_lesson(self, updates: int) -> None:
        """Count a lesson's updates. The first lesson with any is slow, and only starts the clock."""
        if self._window is None:
            self._window = self._meter() if updates and self._is_on else None
            return
        self._updates += updates
        if (seconds := time.monotonic() - self._window.since) >= _WINDOW_SECONDS:
            rate = self._updates / seconds
            self._end_window(rate / _MARGIN if self._uses_many else rate, self._window.read())
            self._window, self._updates = self._meter(), 0

    def _end_window(self, rate: float, load: Load) -> None:
        self._waits = load.spare < _ALWAYS_SPARE
        if self._rate_before is None:
            self._windows_left -= 1
            has_room = load.busy >= _LEAST_BUSY and load.spare >= _LEAST_SPARE
            if self._windows_left <= 0 and (has_room or self._uses_many):
                self._rate_before, self._uses_many = rate, not self._uses_many
            return
        is_worse, self._rate_before = rate < self._rate_before, None
        if is_worse:
            self._uses_many = not self._uses_many
        else:
            log.info("Learning goes on with up to %d threads.", self._many if self._uses_many else self._few)
        self._pause = self._windows_left = min(4 * self._pause, _MOST_WINDOWS) if is_worse else _FEWEST_WINDOWS

    def _meter(self) -> Meter:
        return Meter(self._few, self._cores)


def _use(threads: int) -> None:
    if threads != torch.get_num_threads():  # setting it makes torch rebuild its pool
        torch.set_num_threads(threads)
