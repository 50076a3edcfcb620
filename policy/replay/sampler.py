"""Draws windows of consecutive steps from a ring: uniformly, or by priority and by how recent they are."""

from typing import NamedTuple

import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.system.errors import ConfigError
from muster.policy.replay.ring import Ring
from muster.policy.replay.rounds import BufferSettings
from muster.policy.replay.sum_tree import SumTree

_PRIORITY_FLOOR = 1e-6
_MAX_ERROR_SHARE = 0.9
"""A sequence's priority is this much its largest error, and the rest its mean error (Kapturowski et al. 2019)."""


class Windows(NamedTuple):
    """Runs of up to T steps of one episode, side by side. Each array is [time, windows]."""

    ring: Ring
    places: Array
    """T + 1 rows of the ring. The last is repeated where an episode has no more."""
    terminal: Array
    """For each of those rows, whether the episode has terminated there."""
    is_step: Array
    """For each of the T steps, whether it exists."""
    reward: Array
    replaced: Arrays
    """Observation parts that take the place of the stored ones, for each row."""

    @classmethod
    def at(cls, ring: Ring, starts: Array, steps: int) -> "Windows":
        places = ring.follow(starts, steps)
        is_step = places[1:] != places[:-1]
        return cls(ring, places, ring.columns["terminal"][places], is_step, ring.columns["reward"][places[:-1]], {})


class Sampler:
    """Chooses where windows start, with NumPy's global generator. A row that cannot start one has the weight 0."""

    def __init__(self, ring: Ring, settings: BufferSettings, *, is_recurrent: bool, burn_in: int) -> None:
        self.tree, self.top_priority = SumTree(ring.size), 1.0
        self.is_plain = not settings.prioritized and not is_recurrent
        """True for single transitions without priorities, which are drawn without the sum tree."""
        self._ring, self._settings, self._burn_in = ring, settings, burn_in

    def add(self, places: Array) -> None:
        """Give new rows the highest priority so far, so that each is seen soon."""
        if self._burn_in:  # a start waits at 0 until a step beyond its burn-in arrives, which may be rounds later
            self.tree.set(places, 0)
            self.tree.set(self._ring.starts_for(places, self._burn_in), self.top_priority)
        else:
            self.tree.set(places, self._ring.columns["can_start"][places] * self.top_priority)

    def restore(self, priorities: Array) -> None:
        """Start over with the priorities of the ring's filled rows, in a tree of its present size."""
        self.tree = SumTree(self._ring.size)
        self.tree.set(np.arange(len(priorities)), priorities)

    def draw(self, count: int, importance_exponent: float) -> tuple[Array, Array]:
        """Return the starts, and the importance weights of their priorities, of which the largest is 1."""
        while self.tree.total > 0:
            starts = self._draw_plainly(count) if self.is_plain else self._draw_from_tree(count)
            is_whole = self._ring.has_history(starts)
            if is_whole.all():
                weight = self.tree.weights[starts] ** -importance_exponent
                return starts, (weight / weight.max()).astype(np.float32)
            self.tree.set(starts[~is_whole], 0)
        raise ConfigError(
            "policy.learn.replay.size is too small to hold one step with its frames and its burn-in. Raise it."
        )

    def reprioritize(self, starts: Array, window: Array, errors: Array) -> None:
        """Set the priorities of the starts from the absolute errors of their steps. `window` says whose each is."""
        largest = np.zeros(len(starts))
        np.maximum.at(largest, window, errors)
        mean = np.bincount(window, errors, len(starts)) / np.bincount(window, minlength=len(starts)).clip(min=1)
        size = _MAX_ERROR_SHARE * largest + (1 - _MAX_ERROR_SHARE) * mean
        priorities = (size + _PRIORITY_FLOOR) ** self._settings.priority_exponent
        self.top_priority = max(self.top_priority, float(priorities.max()))
        self.tree.set(starts, priorities)

    def _draw_plainly(self, count: int) -> Array:
        """Draw starts by their recency alone. One large draw equals several small ones."""
        ring, starts = self._ring, np.zeros(0, np.int64)
        while missing := count - len(starts):
            ranks = np.random.random(missing) ** (1 / (1 + self._settings.recency)) * ring.filled
            places = (ring.oldest + ranks.astype(np.int64)) % ring.filled
            starts = np.append(starts, places[self.tree.weights[places] > 0])
        return starts

    def _draw_from_tree(self, count: int) -> Array:
        """Draw starts by their weights, and keep each with the chance that its recency gives it."""
        ring, starts = self._ring, np.zeros(0, np.int64)
        while missing := count - len(starts):
            places = self.tree.draw(missing)
            if self._settings.recency:
                ranks = (places - ring.oldest) % ring.size + 1
                places = places[np.random.random(missing) < (ranks / ring.filled) ** self._settings.recency]
            starts = np.append(starts, places)
        return starts
