"""`env.controls`: attributes of the env that change as a run goes on."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.core.config.schedule import Schedule
from muster.core.config.section import validate
from muster.core.system.errors import ConfigError

Controls = dict[str, Any]
"""The JSON value of each controlled env attribute, by name."""


@dataclass(frozen=True)
class Progress:
    """What a function in `env.controls` is told, once for each batch."""

    env_steps: int
    """The env steps in all earlier batches."""
    controls: Controls
    """The previous batch's controls. Empty for the first batch."""
    learn: dict[str, Any] | None
    """The latest learn row of the metrics."""
    eval: dict[str, Any] | None

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


Curriculum = Callable[[Progress], Any]


class _SignedSchedule(Schedule):
    start: float
    end: float


def check_controls(given: Any, *, with_schedules: bool = False) -> Controls:
    """Validate controls and return a copy in plain JSON values. Raise `ValueError` if they are invalid."""
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in given):
        raise ValueError(f"must be a dict by attribute name, as in dict(length=5), not {given!r:.80}.")
    checked = {}
    for name, value in given.items():
        try:
            if isinstance(value, Mapping) and with_schedules:
                validate(_SignedSchedule, value, name)
            elif isinstance(value, Mapping):
                raise TypeError
            checked[name] = json.loads(json.dumps(value, allow_nan=False, default=_from_numpy))
        except ConfigError as error:
            raise ValueError(str(error)) from None
        except (TypeError, ValueError):
            raise ValueError(f"{name} must be a finite number, a text or a list, not {value!r:.80}.") from None
    return checked


def scheduled(controls: Controls) -> Curriculum:
    schedules = {name: _SignedSchedule(**value) for name, value in controls.items() if isinstance(value, dict)}
    return lambda progress: controls | {name: schedule.at(progress.env_steps) for name, schedule in schedules.items()}


def _from_numpy(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    return value.tolist()
