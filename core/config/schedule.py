"""A rate that may change as the run goes on."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, model_validator

from muster.core.config.section import Count, NonNegative, Section


class Schedule(Section):
    """A value that changes with env steps. A plain number in a config is a constant schedule."""

    start: NonNegative
    end: NonNegative
    env_steps: Count
    """Where a linear schedule reaches `end`; the time constant of an exponential one."""
    type: Literal["linear", "exp"] = "linear"

    @classmethod
    def constant(cls, value: float) -> "Schedule":
        return cls(start=value, end=value, env_steps=1)

    def at(self, env_steps: int) -> float:
        progress = env_steps / self.env_steps
        remaining = math.exp(-progress) if self.type == "exp" else max(0.0, 1 - progress)
        return self.end + (self.start - self.end) * remaining

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return given
        if isinstance(given, bool) or not isinstance(given, Real) or not 0 <= float(given) < math.inf:
            raise ValueError(f"must be a number from 0 up, or dict(start=..., end=..., env_steps=...), not {given!r}")
        return {"start": given, "end": given, "env_steps": 1}


def _at_most_one(schedule: Schedule) -> Schedule:
    if (highest := max(schedule.start, schedule.end)) > 1:
        raise ValueError(f"must stay from 0 to 1, but reaches {highest:g}.")
    return schedule


FractionSchedule = Annotated[Schedule, AfterValidator(_at_most_one)]
