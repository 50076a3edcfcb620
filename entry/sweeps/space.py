"""What a sweep searches: checked against the settings before any trial, and drawn from through Optuna."""

import itertools
import math
from typing import Any

import optuna

from muster.core.config.code import Json
from muster.core.config.section import validate
from muster.core.config.settings import Settings
from muster.core.config.source import ConfigSource
from muster.core.config.sweep import Range
from muster.core.system.errors import ConfigError
from muster.policy.runtime.experiment import Experiment

_FIXED = ("sweep", "policy.eval.score", "policy.eval.every_steps")
"""Keys that cannot be swept, as trials that differed in them could not be compared."""
_UNTYPED = ("env.kwargs.", "env.eval_kwargs.", "env.controls.", "env.eval_controls.")


class Space:
    """A sweep's dimensions. Optuna stores plain values only, so its parameter for a list of choices is an index."""

    def __init__(self, config: Json) -> None:
        if (settings := validate(Settings, config).sweep) is None:
            raise ConfigError("sweep: this key is required, as in sweep=dict(space={'policy.gamma': [0.9, 0.99]}).")
        self.settings, self.dimensions = settings, settings.dimensions()
        self._base = config | {"sweep": None}
        self._whole: set[str] = set()
        for key, dimension in self.dimensions.items():
            others = (*_FIXED, *self.dimensions.keys() - {key})
            if clash := next((other for other in others if f"{key}.".startswith(f"{other}.")), None):
                reason = "is the same in all trials" if clash in _FIXED else "is swept as a whole"
                raise ConfigError(f"sweep.space[{key!r}]: {clash} {reason}.")
            if isinstance(dimension, Range) and self._takes_whole_numbers(key, dimension):
                self._whole.add(key)
            for value in (dimension.low, dimension.high) if isinstance(dimension, Range) else dimension:
                if problem := self._problem(key, value):
                    raise ConfigError(f"sweep.space[{key!r}], with the value {value!r:.80}: {problem}")

    def grid(self, most: int) -> list[dict[str, int]] | None:
        """Return Optuna's parameters for every combination, or None if there are more than `most`."""
        axes = []
        for key, dimension in self.dimensions.items():
            if isinstance(dimension, list):
                axes.append(range(len(dimension)))
            elif key in self._whole and dimension.high - dimension.low < most:
                axes.append(range(int(dimension.low), int(dimension.high) + 1))
            else:
                return None
        if math.prod(map(len, axes)) > most:
            return None
        return [dict(zip(self.dimensions, picks, strict=True)) for picks in itertools.product(*axes)]

    def identity(self, params: dict[str, Any]) -> tuple[float | None, ...]:
        """Return a key that is equal for parameters that stand for the same settings."""
        values = self.values(params)
        return tuple((params if isinstance(each, list) else values).get(key) for key, each in self.dimensions.items())

    def suggest(self, trial: optuna.Trial) -> None:
        for key, dimension in self.dimensions.items():
            if isinstance(dimension, list):
                trial.suggest_categorical(key, range(len(dimension)))
            elif key in self._whole:
                trial.suggest_int(key, int(dimension.low), int(dimension.high), log=dimension.log)
            else:
                trial.suggest_float(key, dimension.low, dimension.high, log=dimension.log)

    def values(self, params: dict[str, Any]) -> Json:
        """Return the settings that Optuna's parameters stand for, by dotted key."""
        return {
            key: each[params[key]] if isinstance(each, list) else _rounded(params[key], each)
            for key, each in self.dimensions.items()
            if key in params
        }

    def _takes_whole_numbers(self, key: str, bounds: Range) -> bool:
        """Return whether the setting refuses a fraction: `low=0, high=1` is continuous for `gamma`, but not a count."""
        if key.startswith(_UNTYPED):
            return all(isinstance(self.settings.space[key][end], int) for end in ("low", "high"))
        return bool(self._problem(key, bounds.low + min(1, bounds.high - bounds.low) / math.pi))

    def _problem(self, key: str, value: Any) -> str:
        try:
            Experiment.parse(ConfigSource(given=self._base, changes={key: value}).load().config).check_budget()
        except ConfigError as error:
            return str(error).removeprefix("--set ")
        return ""


def _rounded(value: float, bounds: Range) -> float:
    """Round to a thousandth of the value or the range, so that tables and `best.py` show exactly what was trained."""
    scale = min(abs(value) or math.inf, bounds.high - bounds.low)
    rounded = round(value, 3 - math.floor(math.log10(scale)))
    return value if isinstance(value, int) else min(max(rounded, bounds.low), bounds.high)
