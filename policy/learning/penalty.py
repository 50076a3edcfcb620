"""Charges the costs of `policy.constraints` to rewards, which is all that a learn mode sees of them."""

from collections.abc import Callable, Mapping

import numpy as np

from muster.core.data.archive import Array
from muster.core.protocol.messages import Price


def penalized(reward: Array, cost_of: Callable[[str], Array | float], prices: Mapping[str, Price]) -> Array:
    """Return (reward - sum of multiplier * cost) / (1 + sum of weights), whose size no multiplier can blow up.

    A cost that is NaN was not given, and counts as 0. An infinite one is that of a failed step.
    """
    if not prices:
        return reward
    charge = sum(
        price.multiplier * np.nan_to_num(cost_of(key), posinf=price.failure_cost, neginf=0)
        for key, price in prices.items()
    )
    return np.asarray((reward - charge) / (1 + sum(price.weight for price in prices.values())), np.float32)
