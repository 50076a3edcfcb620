"""A look at a replay's rewards as a whole: how large the returns are, and whether states matter to them at all."""

from typing import NamedTuple

import numpy as np

from muster.core.data.archive import Array
from muster.policy.learning.maths import window_returns
from muster.policy.replay.sampler import Windows


class Survey(NamedTuple):
    """Long windows from random steps, with the rewards and ends that samples have."""

    windows: list[Windows]
    gamma: float

    @property
    def returns(self) -> Array:
        """[windows]: the discounted return from each window's first step."""
        returns = [window_returns(each.reward, each.is_step, each.terminal, self.gamma) for each in self.windows]
        return np.concatenate(returns)

    @property
    def is_flat(self) -> bool:
        """True if no state has been better than another: all rewards are 0, or a cost of the action with no end."""
        reward = np.concatenate([each.reward[each.is_step] for each in self.windows])
        if not reward.any():
            return True
        if any(each.terminal.any() for each in self.windows):
            return False
        action = np.concatenate([each.ring.columns["action"][each.places[:-1][each.is_step]] for each in self.windows])
        if action.dtype.kind == "f":
            action = action.reshape(len(action), -1)
            terms = np.column_stack([np.ones(len(action)), action, np.abs(action), action**2])
            cost = terms @ np.linalg.lstsq(terms, reward, rcond=None)[0]
        else:
            cost = np.bincount(action, reward)[action] / np.bincount(action)[action]
        return bool(np.abs(reward - cost).max() < 1e-3 * np.abs(reward).max())
