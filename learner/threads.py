"""Finds out by trial whether a run is faster if its learner also uses the cores that were left to collectors."""

import logging

import psutil
import torch

from muster.policy.runtime.cores import MAX_THREADS, available_cores

log = logging.getLogger(__name__)

_WINDOW_SECONDS, _WINDOW_LESSONS = 0.4, 2
_MARGIN = 1.1
"""More threads must be this much faster, since they are not free to other programs."""
_FEWEST_WINDOWS, _MOST_WINDOWS = 8, 256
"""Between trials."""
_LEAST_BUSY_SHARE, _LEAST_IDLE_CORES = 0.8, 0.4
"""A trial takes from collectors that are the bottleneck, and on a full machine makes updates many times slower."""


def wants_idle_core(learner: psutil.Process) -> bool:
    """Whether the learner has been busy since the last call, and another core has not."""
    own, idle = learner.cpu_percent() / 100, sum(1 - busy / 100 for busy in psutil.cpu_percent(percpu=True))
    return bool(own >= _LEAST_BUSY_SHARE and idle >= _LEAST_IDLE_CORES)


class ThreadTuner:
    """It counts updates over the time from lesson to lesson, so what more threads take from collectors counts too.

    A trial lasts one window. Trials come ever more seldom while they change nothing.
    """

    def __init__(self) -> None:
        self._few = torch.get_num_threads()
        self._many = max(self._few, min(available_cores(), MAX_THREADS))
        self._process = psutil.Process()
        self._since: float | None = None
        self._updates = self._lessons = 0
        self._rate_before: float | None = None
        """During a trial."""
        self._pause = self._windows_left = 1

    def note(self, updates: int, now: float) -> None:
        """After each lesson. The first with updates is slow for reasons of its own, and only starts the clock."""
        if self._since is None:
            if updates:
                self._since = now
                wants_idle_core(self._process)  # starts its measurement
            return
        self._updates, self._lessons = self._updates + updates, self._lessons + 1
        if self._lessons >= _WINDOW_LESSONS and now - self._since >= _WINDOW_SECONDS:
            rate = self._updates / (now - self._since)
            self._since, self._updates, self._lessons = now, 0, 0
            self._end_window(rate if torch.get_num_threads() == self._few else rate / _MARGIN)

    def _end_window(self, rate: float) -> None:
        has_room = wants_idle_core(self._process) or torch.get_num_threads() > self._few
        if self._rate_before is None:
            self._windows_left -= 1
            if self._windows_left <= 0 and has_room:
                self._rate_before = rate
                self._switch()
            return
        is_worse, self._rate_before = rate < self._rate_before, None
        if is_worse:
            self._switch()
        else:
            log.info("Learning goes on with %d threads.", torch.get_num_threads())
        self._pause = self._windows_left = min(4 * self._pause, _MOST_WINDOWS) if is_worse else _FEWEST_WINDOWS

    def _switch(self) -> None:
        torch.set_num_threads(self._many if torch.get_num_threads() == self._few else self._few)
