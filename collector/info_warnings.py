"""`env.info_keys`: warns of a key that never comes, or whose number is infinite."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.envs.info import MOST_NAMES
from muster.core.data.spaces import MASK
from muster.worker.service import WorkerSignals

_PATIENCE_STEPS = 10_000
"""How many steps a key is waited for, unless an episode ends first: it may come only with the last step."""


class InfoWarnings:
    """Warns of a missing or infinite `env.info_keys` number, and of an action mask that goes unused."""

    def __init__(self, keys: Sequence[str], signals: WorkerSignals) -> None:
        self._keys, self._signals = keys, signals
        self._unseen = dict(enumerate(keys))
        self._names: set[str] = set()
        self._steps, self._has_warned = 0, False

    def note_names(self, names: set[str], *, has_mask: bool) -> None:
        if MASK in names - self._names and not has_mask:
            self._signals.warn(
                f"The env gives an {MASK} in the info of a step, but none in that of its first reset. So the mask is "
                "not used, and illegal actions may be taken. Give it from the reset on, or in the observation.",
                topic=MASK,
            )
        self._names.update(sorted(names)[: 2 * MOST_NAMES - len(self._names)], names & {MASK})

    def note_steps(self, steps: Arrivals) -> None:
        if not self._keys:
            return
        numbers = steps.numbers[:, : len(self._keys)]
        if np.isinf(numbers).any():
            for key in compress(self._keys, np.isinf(numbers).sum(axis=0)):
                warning = f"env.info_keys: {key!r} was infinite, and its means leave that out."
                self._signals.warn(warning, topic=f"inf/{key}")
        self._steps += len(numbers)
        for column in [column for column in self._unseen if np.isfinite(numbers[:, column]).any()]:
            self._signals.withdraw(f"info/{self._unseen.pop(column)}")
        if not self._has_warned and ((steps.terminated | steps.truncated).any() or self._steps >= _PATIENCE_STEPS):
            self._has_warned = True
            names = f"The keys there were: {', '.join(sorted(self._names))}." if self._names else "It was empty."
            for key in self._unseen.values():
                self._signals.warn(
                    f"env.info_keys: no step's info has had a number for {key!r}. {names}", topic=f"info/{key}"
                )
