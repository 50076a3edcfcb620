"""Remembers the largest number in the steps that a learner has read, as the first suspect when an update is NaN."""

from collections.abc import Iterable

import numpy as np

from muster.core.data.agents import GroupFragments
from muster.core.data.archive import Array
from muster.core.data.fragment import Fragment

_SUSPECT_SIZE = 1e4


class LargestValue:
    def __init__(self) -> None:
        self._size, self._place = _SUSPECT_SIZE, ""

    def note(self, batch: int, fragments: Iterable[GroupFragments]) -> None:
        for fragment in (own for each in fragments for own in each.groups.values()):
            if isinstance(fragment, Fragment):
                self._note_column(batch, fragment, "reward", fragment.reward)
                for name, part in fragment.observation.items():
                    self._note_column(batch, fragment, name, part)

    def advice(self) -> str:
        return (
            f"{self._place}Lower the learning rate, or normalize the observations and rewards. If the weights have "
            "diverged already, start a new run with policy.init_from set to this one, which takes its best policy."
        )

    def _note_column(self, batch: int, fragment: Fragment, name: str, values: Array) -> None:
        if values.dtype.kind != "f" or not values.size or not max(values.max(), -values.min()) > self._size:
            return
        index = np.unravel_index(np.abs(values).argmax(), values.shape)
        is_reward = values is fragment.reward
        starts = fragment.starts if is_reward else fragment.first_rows
        piece = np.searchsorted(starts, index[0], side="right") - 1
        step = fragment.first_step[piece] + index[0] - starts[piece] + is_reward
        self._size = abs(float(values[index]))
        self._place = (
            f"The largest value so far is {name!r} = {values[index]:.3g}, at an env's step {step} in batch {batch}. "
        )
