"""The settings of a sweep."""

from typing import Annotated, Any

from pydantic import Field, model_validator

from muster.core.config.section import Section, validate


class Range(Section):
    """A range to draw from. It gives whole numbers if the setting takes no others."""

    low: float
    high: float
    log: bool = False

    @model_validator(mode="after")
    def _check_bounds(self) -> "Range":
        if self.low >= self.high:
            raise ValueError(f"this range is empty: low, {self.low:g}, must be below high, {self.high:g}.")
        if self.log and self.low <= 0:
            raise ValueError(f"a log scale cannot reach 0, and low is {self.low:g}.")
        return self


class SweepSettings(Section):
    space: Annotated[dict[str, Any], Field(min_length=1, max_length=100)]
    """By dotted key: a list of values, or `dict(low=..., high=..., log=False)`."""
    trials: Annotated[int, Field(ge=1, le=10_000)] = 20
    """How many trials to run, counting those that are pruned or fail."""
    prune: bool = True
    """Stop a trial whose best evaluation so far is below the completed trials' median at the same step."""
    final_seeds: Annotated[int, Field(ge=0, le=100)] = 3
    """The best three trials are trained again on this many fresh seeds, which pick the winner."""
    fail_on_machine_fault: bool = False
    """Count a run that the machine keeps ending as failed, and go on: for settings that get it killed for memory."""

    @model_validator(mode="after")
    def _check_space(self) -> "SweepSettings":
        self.dimensions()
        return self

    def dimensions(self) -> dict[str, list[Any] | Range]:
        found: dict[str, list[Any] | Range] = {}
        for key, given in self.space.items():
            if isinstance(given, dict):
                found[key] = validate(Range, given, f"sweep.space[{key!r}]")
            elif isinstance(given, list | tuple | range) and 0 < len(given) <= 1000:
                found[key] = list(given)
            else:
                raise ValueError(
                    f"space[{key!r}] is {given!r:.80}. Give a list of 1 to 1,000 values, or dict(low=..., high=...)."
                )
        return found
