"""`policy.constraints`: steers a multiplier for each cost by a PID rule (Stooke et al. 2020), and judges evaluations.

Errors are in units of the limit, and multipliers in units of a usual step's reward, so no gain depends on a scale.
"""

import math
from collections.abc import Mapping
from typing import Any

from muster.commander.ledger import Ledger, OpenBatch, Steering
from muster.commander.plan import Plan
from muster.core.protocol.messages import COST_SIZE, COST_SQUARE, REWARD_SIZE, Played, Price, Tallies
from muster.core.system.errors import ConfigError

_UNIT_STEPS = 1000
"""The controller's unit of time. A larger batch is one unit too, as a policy moves only so far in one version."""
_PROPORTIONAL, _INTEGRAL, _DERIVATIVE = 0.5, 0.06, 0.5
_INTEGRAL_WITH_REPLAY = 0.18
"""A replay reprices all its steps at once, so its policy follows sooner than one that learns from new steps alone."""
_SMOOTHING_UNITS, _MOST_SMOOTHED_EPISODES = 2, 20
_LARGEST_ERROR = 3.0
_HEADROOM = 0.03
"""How far under its limit a cost is aimed, so that more than half of the versions meet it."""
_SMALL_WEIGHT, _LARGEST_WEIGHT = 0.05, 100.0
"""A weight is linear in the controller's output up to the first, and exponential above it, up to the second."""
_LARGEST_OUTPUT = math.log1p(_LARGEST_WEIGHT / _SMALL_WEIGHT)
_GAP_RATE, _LARGEST_GAP = 0.25, 0.5
_STANDARD_ERRORS = 2
_PATIENCE_STEPS = 1000
"""How long a key is waited for, at least, as an env may give it only where it is not 0."""


def prices(ledger: Ledger) -> dict[str, Price]:
    """Return what each cost is charged in the next batch's lesson."""
    return {key: own.price for key, own in ledger.steering.items()}


def steer(ledger: Ledger, plan: Plan, batch: OpenBatch) -> None:
    """Move each multiplier by a batch's costs. They count step by step, so no episode has to end in the batch."""
    integral_gain = _INTEGRAL_WITH_REPLAY if plan.pacing.is_replayed else _INTEGRAL
    charges_failures = plan.settings.env.failure_reward is not None  # or else learn mode never sees them
    for key, limit in plan.constraints.items():
        own = ledger.steering.setdefault(key, Steering())
        _measure(own, key, batch.tallies)
        if own.episode_steps is not None and batch.steps:
            failures = _total(batch.tallies, "episode_end/failed") if charges_failures else 0
            cost = _total(batch.tallies, f"info/{key}") + failures * _failure_cost(own, limit)
            _control(own, limit, cost / batch.steps * own.episode_steps, batch.steps, integral_gain)


def _measure(own: Steering, key: str, tallies: Tallies) -> None:
    """Update the usual sizes of a reward and of a cost over the whole run, and the recent length of an episode."""
    rewards, steps = tallies.get(REWARD_SIZE, (0.0, 0))
    own.steps += steps
    own.given_steps += tallies.get(f"info/{key}", (0.0, 0))[1]
    own.reward_sizes += rewards
    own.cost_sizes += _total(tallies, COST_SIZE + key)
    own.cost_squares += _total(tallies, COST_SQUARE + key)
    lengths, episodes = tallies.get("episode_length", (0.0, 0))
    if episodes:
        kept = math.exp(-min(1, lengths / _UNIT_STEPS) / _SMOOTHING_UNITS)
        own.ended_steps = kept * own.ended_steps + lengths
        own.ended_episodes = kept * own.ended_episodes + episodes


def _control(own: Steering, limit: float, episode_cost: float, steps: int, integral_gain: float) -> None:
    """Take one step of the PID rule. The derivative acts only on a rising cost, and the integral is clamped."""
    assert own.episode_steps is not None
    scale, elapsed = _scale(own, limit), min(1, steps / _UNIT_STEPS)
    steps_between_costs = own.episode_steps * min(own.step_cost / scale, _MOST_SMOOTHED_EPISODES)
    rate = -math.expm1(-min(elapsed, steps / max(1, steps_between_costs)) / _SMOOTHING_UNITS)
    own.excess += rate * ((episode_cost - limit) / scale - own.excess)
    own.excess = _clip(own.excess, -2 * _LARGEST_ERROR, 2 * _LARGEST_ERROR)
    headroom = _HEADROOM + max(0, own.gap) if limit else 0  # a cost of 0 cannot be undercut
    error = _clip(own.excess + headroom, -_LARGEST_ERROR, _LARGEST_ERROR)
    own.slow_error += rate / _SMOOTHING_UNITS * (error - own.slow_error)
    own.integral = _clip(own.integral + integral_gain * error * elapsed, 0, _LARGEST_OUTPUT)
    output = _PROPORTIONAL * error + own.integral + _DERIVATIVE * max(0, error - own.slow_error)
    weight = _SMALL_WEIGHT * math.expm1(_clip(output, 0, _LARGEST_OUTPUT))
    multiplier = weight * own.step_reward / own.step_cost
    own.price = Price(multiplier=multiplier, weight=weight, failure_cost=_failure_cost(own, limit))


def missing_key(ledger: Ledger) -> str | None:
    """Return the error for a key that training has never given, once whole episodes and enough steps have shown it."""
    for key, own in ledger.steering.items():
        is_shown = ledger.ended or (own.ended_episodes and own.steps >= _PATIENCE_STEPS)
        if is_shown and own.steps and not own.given_steps:
            _, lead, names = ledger.warnings.get(f"info/{key}", "").partition(" The keys there were")
            return (
                f"policy.constraints: none of {own.steps:,} training steps had a number for {key!r} in its info."
                f"{lead}{names} Give it at each step, even where it is 0."
            )
    return None


def check_given(ledger: Ledger, result: Played) -> None:
    """Refuse an evaluation that lacks a key which training gives at every step, as it would pass for free."""
    for key in not_given(ledger, result):
        if ledger.steering[key].given_steps == ledger.steering[key].steps:
            raise ConfigError(
                f"policy.constraints: every training step has {key!r} in its info, and no step of an evaluation has. "
                "Its envs must give it too. Look at env.eval_kwargs and slot.mode, or for a key that only EnvPool has."
            )


def not_given(ledger: Ledger, result: Played) -> list[str]:
    """Return the keys that training has given, and that none of an evaluation's good steps has."""
    if sum(result.lengths) <= _total(result.tallies, "eval_end/failed"):
        return []
    known = [key for key, own in ledger.steering.items() if own.given_steps]
    return [key for key in known if not result.tallies.get(f"eval_info/{key}", (0.0, 0))[1]]


def note_evaluation(ledger: Ledger, plan: Plan, row: Mapping[str, Any]) -> None:
    """Track how much more the policy costs without its exploration noise, so that training aims lower by that."""
    for key, excess in _excesses(ledger, plan, row, _STANDARD_ERRORS).items():
        if (own := ledger.steering.get(key)) is not None:
            own.gap += _GAP_RATE * (_clip(excess - own.excess, -_LARGEST_GAP, _LARGEST_GAP) - own.gap)


def excess(ledger: Ledger, plan: Plan, row: Mapping[str, Any]) -> float:
    """Return by what share of its limit an evaluation's worst cost is too high, or 0 if all are low enough.

    Two standard errors are added to each cost, since the best of many noisy evaluations has usually been lucky.
    """
    return max([0.0, *_excesses(ledger, plan, row, _STANDARD_ERRORS).values()])


def broken(ledger: Ledger, plan: Plan, row: Mapping[str, Any]) -> list[str]:
    """Return the keys whose mean cost in an evaluation is over the limit."""
    return [key for key, excess in _excesses(ledger, plan, row, 0).items() if excess > 0]


def _excesses(ledger: Ledger, plan: Plan, row: Mapping[str, Any], standard_errors: float) -> dict[str, float]:
    found = {}
    for key, limit in plan.constraints.items():
        own = ledger.steering.get(key, Steering())
        error = row[f"eval_cost_std/{key}"] / math.sqrt(max(1, len(row["seeds"]) - 1))
        cost = row[f"eval_cost/{key}"] + standard_errors * error + row["eval_end/failed"] * _failure_cost(own, limit)
        found[key] = 0.0 if math.isclose(cost, limit) else (cost - limit) / _scale(own, limit)
    return found


def _failure_cost(own: Steering, limit: float) -> float:
    """Return what a failed step is taken to cost: more than the whole limit, so that failing never dodges it."""
    return abs(limit) + own.step_cost


def _scale(own: Steering, limit: float) -> float:
    return abs(limit) or own.step_cost


def _total(tallies: Tallies, name: str) -> float:
    return tallies.get(name, (0.0, 0))[0]


def _clip(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))
