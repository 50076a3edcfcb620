"""Draws rows in proportion to their weights, in a few array operations."""

from itertools import pairwise

import numpy as np

from muster.core.data.archive import Array

_FAN_OUT = 32


class SumTree:
    def __init__(self, size: int) -> None:
        self._levels: list[Array] = []
        """The levels, from the rows up. Each entry of a level is the sum of one line of the level below."""
        while not self._levels or size > 1:
            size = -(-size // _FAN_OUT)
            self._levels.append(np.zeros((size, _FAN_OUT)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return float(self._levels[-1].sum())

    def set(self, rows: Array, weights: Array | float) -> None:
        self.weights[rows] = weights
        for level, above in pairwise(self._levels):
            rows = np.unique(rows // _FAN_OUT)
            above.reshape(-1)[rows] = level[rows].sum(axis=1)

    def draw(self, count: int) -> Array:
        """Draw rows. Each level gets a fresh random number, so that rounding never picks a row of weight zero."""
        nodes = np.zeros(count, np.int64)
        randoms = np.random.random((count, len(self._levels), 1))  # so one large draw equals several small ones
        for depth, level in enumerate(reversed(self._levels)):
            sums = level[nodes].cumsum(axis=1)
            nodes = nodes * _FAN_OUT + (sums <= randoms[:, depth] * sums[:, -1:]).sum(axis=1)
        return nodes
