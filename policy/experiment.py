"""A whole config, validated: the run's settings and its policy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from muster.core.code import Json, strip_code
from muster.core.cores import available_cores, fit_to_cores
from muster.core.errors import ConfigError
from muster.core.schedule import Schedule
from muster.core.section import Section, validate
from muster.core.settings import Settings
from muster.policy.recipe import Recipe


@dataclass(frozen=True)
class Experiment:
    settings: Settings
    recipe: Recipe

    @classmethod
    def parse(cls, config: Json) -> "Experiment":
        settings = validate(Settings, config)
        recipe = Recipe.parse(settings.policy)
        if settings.stop.eval_return is not None and recipe.settings.eval.every_steps is None:
            raise ConfigError("stop.eval_return needs evaluations, but policy.eval.every_steps is None.")
        if settings.system.learners > 1 and recipe.pacing.episodes:
            raise ConfigError("system.learners: this policy sees only returns, so it has no minibatch to share. Use 1.")
        system = fit_to_cores(settings.system, recipe.pacing, available_cores())
        return cls(settings.model_copy(update={"system": system}), recipe)

    @cached_property
    def json(self) -> Json:
        """Every setting, defaults included, with placeholders for code. This is what is sent and stored."""
        return dict(strip_code(_as_dict(self.settings) | {"policy": _as_dict(self.recipe.settings)}))

    @property
    def eval_envs(self) -> int:
        evaluation = self.recipe.settings.eval
        return min(evaluation.episodes, evaluation.envs or self.settings.system.envs_per_collector)


def _as_dict(value: Any) -> Any:
    """Unlike pydantic's own dump, this leaves the user's objects as they are."""
    if isinstance(value, Schedule) and value.start == value.end:
        return value.start
    if isinstance(value, Section):
        return {name: _as_dict(item) for name, item in value}
    return [_as_dict(item) for item in value] if isinstance(value, list) else value
