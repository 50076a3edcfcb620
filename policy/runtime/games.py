"""The defaults that a policy gets in a league, or against opponents."""

from dataclasses import replace
from typing import Any

from muster.core.config.league import RANDOM
from muster.core.config.settings import Settings
from muster.policy.runtime.configured import ConfiguredPolicy

_GAMES_PER_OPPONENT = 100


def with_game_defaults(policy: ConfiguredPolicy, settings: Settings) -> ConfiguredPolicy:
    """Self-play's own return says nothing, and the likeliest action ruins a mixed strategy."""
    evaluation, defaults = policy.settings.eval, dict[str, Any]()
    if settings.league is not None:
        defaults["sample"] = policy.declaration.is_stochastic and policy.pacing.unit.has_steps
    if not (opponents := evaluation.opponents or [RANDOM] * (settings.league is not None)):
        return policy
    defaults["episodes"] = _GAMES_PER_OPPONENT * len(opponents)
    defaults = {key: value for key, value in defaults.items() if key not in evaluation.model_fields_set}
    evaluation = evaluation.model_copy(update=defaults | {"opponents": opponents})
    return replace(policy, settings=policy.settings.model_copy(update={"eval": evaluation}))
