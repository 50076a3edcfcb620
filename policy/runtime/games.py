"""The defaults that a policy gets in a league, against opponents, or without an env."""

from dataclasses import replace
from typing import Any

from muster.core.config.league import RANDOM
from muster.core.config.schedule import Schedule
from muster.core.config.settings import Settings
from muster.policy.algorithms import impala, ppo
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.settings import PolicySettings

_GAMES_PER_OPPONENT = 100
_ENTROPY_WEIGHT = Schedule(start=0.2, end=0.05, env_steps=30_000, type="exp")
"""Keeps every action in play, above all while the opponent is too weak to show which ones are needed."""

_LEAGUE_DEFAULTS: dict[type[PolicySettings], dict[str, dict[str, Any]]] = {
    ppo.Settings: {
        "collect": {"steps": 1024},
        "learn": {
            "magnet_weight": 1.0,
            "entropy_weight": _ENTROPY_WEIGHT,
            "learning_rate": Schedule(start=1e-3, end=3e-4, env_steps=200_000, type="exp"),
            "epochs": 4,
        },
    },
    impala.Settings: {
        "learn": {
            "magnet_weight": 1.0,
            "entropy_weight": _ENTROPY_WEIGHT,
            "magnet_rate": 0.1,  # one gradient step a batch is slow to answer the magnet, and slower with momentum
            "adam_betas": [0.0, 0.999],
        },
    },
}
"""Each algorithm's defaults in a league. Without the magnet, self-play circles a mixed equilibrium ever more widely.

Advantages are standardized. So whatever the payoffs of a one-move game, a change in one side's log-probabilities moves
the other's advantages by at most as much. Against a magnet of weight 1, each answer is then smaller than the last.
"""


def with_game_defaults(policy: ConfiguredPolicy, settings: Settings) -> ConfiguredPolicy:
    """Fill in the keys that the config leaves out, where a game calls for another default."""
    if settings.league is not None:
        policy = replace(policy, settings=_with_league_learning(policy.settings))
    evaluation, defaults = policy.settings.eval, dict[str, Any]()
    if settings.env.is_missing:
        defaults["every_steps"] = None
    if settings.league is not None:
        defaults["sample"] = policy.declaration.is_stochastic and policy.pacing.unit.has_steps
        if not evaluation.model_fields_set & {"opponents", "score"}:  # a win over random play shows little
            defaults["best_by"] = "league"
    opponents = evaluation.opponents or ([] if settings.league is None else [RANDOM])
    if opponents:
        defaults["episodes"] = _GAMES_PER_OPPONENT * len(opponents)
    if not defaults:
        return policy
    defaults = {key: value for key, value in defaults.items() if key not in evaluation.model_fields_set}
    evaluation = evaluation.model_copy(update=defaults | {"opponents": opponents})
    return replace(policy, settings=policy.settings.model_copy(update={"eval": evaluation}))


def _with_league_learning(settings: PolicySettings) -> PolicySettings:
    """Apply the algorithm's league defaults. A variant gets them too, but for keys with a default of its own."""
    sections = {}
    for algorithm, defaults in _LEAGUE_DEFAULTS.items():
        if not isinstance(settings, algorithm):
            continue
        for name, values in defaults.items():
            section, plain = getattr(settings, name), algorithm.model_fields[name].default
            left_out = values.keys() - section.model_fields_set
            update = {key: values[key] for key in left_out if getattr(section, key, None) == getattr(plain, key)}
            sections[name] = section.model_copy(update=update)
    return settings.model_copy(update=sections)
