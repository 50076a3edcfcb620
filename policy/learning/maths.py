"""RL maths as pure functions. Where a shape is [steps], the steps lie end to end, as in a `Fragment`."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from muster.core.data.archive import Array

_SQUASH_EPSILON = 1e-3


def discounted_sum(terms: Tensor, factors: Tensor) -> Tensor:
    """Return x, where x[t] = terms[t] + factors[t] * x[t + 1], with nothing after the last step. All [steps]."""
    _check_alike(terms, factors)
    sums, products, span = terms.detach().double().clone(), factors.detach().double(), 1
    while span < len(sums):  # each sum has `span` terms so far, and is joined to the sum that follows it
        sums[:-span] += products[: len(sums) - span] * sums[span:]
        products, span = products[:-span] * products[span:], 2 * span
    return sums.to(terms.dtype)


def generalized_advantages(
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    continues: Tensor,
    gamma: float,
    gae_lambda: float,
) -> Tensor:
    """Return A[t] = sum over k of (gamma * lambda)^k * delta[t + k], where delta = r + gamma * V(s') - V(s).

    Schulman et al. 2016, "High-dimensional continuous control using generalized advantage estimation".
    Only termination zeroes V(s'). The sum ends wherever the steps do not continue, for any reason.
    All [steps].
    """
    _check_alike(reward, value, next_value, terminated, continues)
    delta = reward + gamma * next_value * ~terminated - value
    return discounted_sum(delta, gamma * gae_lambda * continues.to(delta.dtype))


def v_trace(
    ratio: Tensor,
    reward: Tensor,
    value: Tensor,
    next_value: Tensor,
    terminated: Tensor,
    continues: Tensor,
    gamma: float,
    trace_lambda: float = 1.0,
    rho_clip: float = 1.0,
    trace_clip: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Return the value targets v, and the advantages rho * (r + gamma * v' - V). All [steps].

    v[s] = V[s] + sum over t of gamma^(t - s) * c[s] * ... * c[t - 1] * rho[t] * delta[t], where rho and
    c / lambda are the clipped `ratio` of the learner's policy to the collector's. Espeholt et al. 2018,
    "IMPALA: scalable distributed deep-RL with importance weighted actor-learner architectures".
    """
    _check_alike(ratio, reward, value, next_value, terminated, continues)
    rho, trace = ratio.clamp(max=rho_clip), trace_lambda * ratio.clamp(max=trace_clip)
    delta = reward + gamma * next_value * ~terminated - value
    correction = discounted_sum(rho * delta, gamma * trace * continues)
    return value + correction, rho * (delta + gamma * correction.roll(-1) * continues)


def n_step_sums(reward: Array, is_step: Array, gamma: float, n: int) -> tuple[Array, Array]:
    """Return r[t] + gamma * r[t + 1] + ... over the next n steps that exist, and how many those are.

    Both arguments are [time, sequences], and both results [time - n + 1, sequences].
    """
    length = len(reward) - n + 1
    reward = reward * is_step
    total, count = reward[:length].copy(), is_step[:length].astype(np.int64)
    for k in range(1, n):
        total += gamma**k * reward[k : k + length]
        count += is_step[k : k + length]
    return total, count


def window_returns(reward: Array, is_step: Array, terminal: Array, gamma: float) -> Array:
    """Return the discounted sum [windows] of the [time, windows] rewards, as a critic would come to value it.

    A critic bootstraps through a time limit. So a window that breaks off, with no `terminal` row, goes on paying at
    its own mean rate. That is left out for those under half of the longest, whose few steps say little.
    """
    weights = gamma ** np.arange(len(reward))
    steps = is_step.sum(0)
    goes_on = ~terminal.any(0) & (2 * steps >= steps.max())
    return np.asarray(weights @ (reward * is_step) * np.where(goes_on, weights.sum() / (weights @ is_step), 1))


def project(values: Tensor, probabilities: Tensor, low: float, high: float) -> Tensor:
    """Return the distribution on evenly spaced atoms from `low` to `high` that is nearest to the given one.

    Each value's probability is shared between the two atoms beside it, so that the mean is kept. One beyond the ends
    goes to the end. All [rows, atoms]. Bellemare et al. 2017, "A distributional perspective on reinforcement learning".
    """
    last = values.shape[1] - 1
    place = ((values - low) * (last / (high - low))).clamp(0, last)
    below = place.nan_to_num().floor().clamp(max=last - 1)  # a NaN stays in the result, but must not be an index
    upper_share, index = probabilities * (place - below), below.long()
    lower = torch.zeros_like(probabilities).scatter_add(1, index, probabilities - upper_share)
    return lower.scatter_add(1, index + 1, upper_share)


def best_legal(scores: Tensor, mask: Tensor | None) -> Tensor:
    """Return the legal action [rows] with the highest of the [rows, actions] scores."""
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).argmax(1)


def double_q_value(chooser: Tensor, valuer: Tensor, mask: Tensor | None) -> Tensor:
    """Return the `valuer`'s Q [rows] for the legal action that the `chooser` ranks first. Both [rows, actions]."""
    return valuer.gather(1, best_legal(chooser, mask).unsqueeze(1)).squeeze(1)


def huber(error: Tensor) -> Tensor:
    """Return the Huber loss: half the square of an error up to 1, and a straight line from there. Any shape."""
    slope = error.detach().clamp(-1, 1)
    return slope * (error - slope / 2)


def squash_value(value: Tensor) -> Tensor:
    """Return h(x) = sign(x) * (sqrt(abs(x) + 1) - 1) + epsilon * x (Pohlen et al. 2018, "Observe and look further")."""
    return value.sign() * ((value.abs() + 1).sqrt() - 1) + _SQUASH_EPSILON * value


def expand_value(squashed: Tensor) -> Tensor:
    """Return the inverse of `squash_value`: the root of its quadratic, in the form that keeps float32's precision."""
    constant = squashed.abs() + 1 + _SQUASH_EPSILON
    root = 2 * constant / (1 + (1 + 4 * _SQUASH_EPSILON * constant).sqrt())
    return squashed.sign() * (root.square() - 1)


def centred_ranks(scores: Tensor) -> Tensor:
    """Return each score's rank among all, from -0.5 to 0.5. Ties share the mean of their ranks. Any shape."""
    flat = scores.flatten()
    ordered = flat.sort().values
    ranks = (torch.searchsorted(ordered, flat) + torch.searchsorted(ordered, flat, right=True) - 1) / 2
    return ((ranks - (len(flat) - 1) / 2) / max(len(flat) - 1, 1)).view_as(scores)


def mean_metrics(updates: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Return each metric's mean over the updates that have it."""
    columns = defaultdict(list)
    for metrics in updates:
        for name, value in metrics.items():
            columns[name].append(value)
    return {name: torch.stack(values).mean() for name, values in columns.items()}


def explained_variance(prediction: Tensor, target: Tensor) -> Tensor:
    """Return 1 - Var(target - prediction) / Var(target), and 0 for a constant target. Both [steps]."""
    _check_alike(prediction, target)
    variance = target.var(correction=0)
    return torch.where(variance > 0, 1 - (target - prediction).var(correction=0) / variance, 0.0)


def standardize(values: Tensor) -> Tensor:
    """Scale [steps] values to zero mean and unit variance, whatever their size. Equal values all give zero."""
    deviation, epsilon = values.std(correction=0), (1e-6 * values.abs().max()).clamp(max=1e-8)
    return torch.where(values.min() == values.max(), 0.0, (values - values.mean()) / (deviation + epsilon))


def _check_alike(*columns: Tensor) -> None:
    if columns[0].ndim != 1 or any(column.shape != columns[0].shape for column in columns):
        raise ValueError(f"Expected equal [steps] shapes, got {[tuple(column.shape) for column in columns]}.")
