"""RL maths as pure functions. Steps lie end to end along the one axis, as in a `Fragment`."""

import torch
from torch import Tensor


def discounted_sum(terms: Tensor, factors: Tensor) -> Tensor:
    """x[t] = terms[t] + factors[t] * x[t + 1], with nothing after the last step. All [steps]."""
    _check_alike(terms, factors)
    total, sums = 0.0, []
    for term, factor in zip(reversed(terms.tolist()), reversed(factors.tolist()), strict=True):
        total = term + factor * total  # plain floats: a tensor operation per step is 50 times slower
        sums.append(total)
    return terms.new_tensor(sums[::-1])


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    continues: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """A[t] = sum over k of (gamma * lambda)^k * delta[t + k], where delta = r + gamma * V(s') - V(s).

    Schulman et al. 2016, "High-dimensional continuous control using generalized advantage estimation".
    Only termination zeroes V(s'). The sum ends wherever the steps do not continue, for any reason.
    All [steps].
    """
    _check_alike(reward, value, next_value, terminated, continues)
    delta = reward + gamma * next_value * ~terminated - value
    return discounted_sum(delta, gamma * gae_lambda * continues.to(delta.dtype))


def explained_variance(prediction: Tensor, target: Tensor) -> Tensor:
    """1 - Var(target - prediction) / Var(target), and 0 for a constant target. Both [steps]."""
    _check_alike(prediction, target)
    variance = target.var(correction=0)
    return torch.where(variance > 0, 1 - (target - prediction).var(correction=0) / variance, 0.0)


def standardize(values: Tensor) -> Tensor:
    """Zero mean and unit variance, over [steps]."""
    return (values - values.mean()) / (values.std(correction=0) + 1e-8)


def _check_alike(*columns: Tensor) -> None:
    if columns[0].ndim != 1 or any(column.shape != columns[0].shape for column in columns):
        raise ValueError(f"Expected equal [steps] shapes, got {[tuple(column.shape) for column in columns]}.")
