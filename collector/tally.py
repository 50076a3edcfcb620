"""Counts what happens in episodes, for training and for evaluation alike."""

from collections.abc import Iterable

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.core.config.settings import EnvSettings
from muster.core.data.archive import Array
from muster.core.data.fragment import End, ends_of
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Tallies

Columns = dict[str, tuple[Array, Array]]
"""Each episode's sum and count, by metric. The metric is the total of the sums over the total of the counts."""


class EpisodeTally:
    """Counts each slot's episode, and ends it at `env.max_episode_steps` or `cut_at`, whatever env plays it."""

    def __init__(self, slots: int, spaces: Spaces, settings: EnvSettings, cut_at: float | None) -> None:
        self.returns, self.lengths = np.zeros(slots), np.zeros(slots, np.int64)
        self.is_stopped = np.zeros(slots, bool)
        """Whether the episode was ended here, and not by its env."""
        self.has_terminated, self.has_failed = np.zeros((2, slots), bool)
        time_limit = settings.max_episode_steps or np.inf
        self._limit = min(time_limit, cut_at or np.inf)
        self._is_time_limit = self._limit == time_limit
        self._lost_steps = np.zeros(slots, np.int64)
        """The steps of each slot's episodes that broke off since one last ended. They count toward `cut_at`."""
        self._keys, self._groups = settings.info_keys, list(spaces.groups)
        self._sums, self._counts, self._last = np.zeros((3, slots, len(self._keys) + len(self._groups)))
        self._last[:] = np.nan

    @property
    def is_cut(self) -> Array:
        """Whether each episode was stopped at `cut_at`, short of any time limit that the task has."""
        return self.is_stopped & (not self._is_time_limit)

    def lose(self, slots: list[int]) -> None:
        """Note that these episodes have broken off, so that an env that always crashes first still ends one."""
        if not self._is_time_limit:
            self._lost_steps[slots] += self.lengths[slots]
            self.lengths[slots] = 0

    def end(self, slots: Array) -> None:
        """Note that these episodes have ended, once their metrics have been read."""
        if not self._is_time_limit:
            self._lost_steps[slots] = self.lengths[slots] = 0

    def begin(self, slots: Array | int) -> None:
        self.returns[slots] = self.lengths[slots] = self.is_stopped[slots] = self.has_failed[slots] = 0
        if self._last.size:
            self._sums[slots], self._counts[slots], self._last[slots] = 0, 0, np.nan

    def add(self, slots: Array, steps: Arrivals) -> Arrivals:
        """Count a step in each of these slots. Return the steps, truncated where an episode has reached its limit."""
        self.returns[slots] += steps.reward
        self.lengths[slots] += 1
        self.has_terminated[slots] = steps.terminated
        if steps.failed.size:
            self.has_failed[slots] = steps.failed
        if self._last.size:
            is_given = np.isfinite(steps.numbers)
            self._sums[slots] += np.where(is_given, steps.numbers, 0)
            self._counts[slots] += is_given
            self._last[slots] = np.where(is_given, steps.numbers, self._last[slots])
        if self._limit == np.inf or not (is_at_limit := (self.lengths + self._lost_steps)[slots] >= self._limit).any():
            return steps
        self.is_stopped[slots] = is_at_limit & ~(steps.terminated | steps.truncated)
        return steps._replace(truncated=steps.truncated | self.is_stopped[slots])

    def episode_columns(self, slots: Array, *, is_evaluation: bool = False) -> Columns:
        """Return the metrics that have one value for each of these episodes."""
        kind, prefix = ("eval", "eval_") if is_evaluation else ("episode", "")
        names = [f"{prefix}final/{key}" for key in self._keys] + [f"{kind}_return/{name}" for name in self._groups]
        ones = np.ones(len(slots))
        columns = {f"{kind}_return": (self.returns[slots], ones), f"{kind}_length": (self.lengths[slots], ones)}
        for index, name in enumerate(names):
            columns[name] = finite_column(self._last[slots, index])
        return columns | end_columns(ends_of(self.has_failed[slots], self.has_terminated[slots], True), kind)

    def longest(self, slots: Array) -> int:
        """Return the steps of the longest of these episodes that was not cut, or 0."""
        return int((self.lengths * ~self.is_cut)[slots].max())

    def costs(self, slots: Array, keys: Iterable[str]) -> dict[str, Array]:
        """Return these episodes' sums of some of `env.info_keys`."""
        return {key: self._sums[slots, self._keys.index(key)] for key in keys}

    def info_columns(self, *, is_evaluation: bool) -> Columns:
        """Return the means of `env.info_keys` over the steps of each episode."""
        prefix = "eval_info" if is_evaluation else "info"
        return {f"{prefix}/{key}": (self._sums[:, at], self._counts[:, at]) for at, key in enumerate(self._keys)}


def end_columns(ends: Array, kind: str) -> Columns:
    """Return the shares of the ways to end, given each episode's `End`."""
    ones = np.ones(len(ends))
    return {f"{kind}_end/{end.name.lower()}": (ends == end.value, ones) for end in End if end != End.CUT}


def finite_column(values: Array) -> tuple[Array, Array]:
    """Return a column in which each finite value counts once, and the others are left out."""
    is_given = np.isfinite(values)
    return np.where(is_given, values, 0), is_given.astype(float)


def add_columns(tallies: Tallies, columns: Columns) -> Tallies:
    """Add the columns' sums and counts to `tallies`, in place, and return them."""
    for name, (sums, counts) in columns.items():
        total, count = tallies.get(name, (0.0, 0))
        tallies[name] = total + float(sums.sum()), count + int(counts.sum())
    return tallies
