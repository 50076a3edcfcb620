"""The settings of self-play, and the fixed opponents that a config may list."""

from pathlib import PurePath
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from muster.core.config.section import MAY_CHANGE, Count, Fraction, Section

LATEST, RANDOM = "latest", "random"


def _check_opponent(given: Any) -> Any:
    if isinstance(given, type) or not (callable(given) or isinstance(given, str | PurePath)):
        raise ValueError(
            f"{given!r:.80} is no opponent. Give 'random', the path of a snapshot or of a run, or a function "
            "(observation, action_mask) -> action."
        )
    return str(given) if isinstance(given, PurePath) else given


Opponents = Annotated[list[Annotated[Any, AfterValidator(_check_opponent)]], Field(max_length=32)]
Patterns = Annotated[list[str], Field(min_length=1)]


class LeagueSettings(Section):
    latest_share: Annotated[Fraction, MAY_CHANGE] = 0.8
    """The share of games in which the current policy plays both sides. The rest have an opponent."""
    add_every_steps: Annotated[Count, MAY_CHANGE] = 20_000
    """Env steps between the snapshots that join the pool."""
    size: Annotated[int, Field(ge=2, le=64), MAY_CHANGE] = 16
    """The most snapshots in the pool."""
    opponents: Opponents = Field(default=[])
    """Fixed opponents: `"random"`, a snapshot's or run's path, or a function `(observation, action_mask) -> action`."""
    opponents_per_batch: Annotated[int, Field(ge=1, le=16), MAY_CHANGE] = 1
    """Opponents drawn for each batch. Each costs a collector a pass through another network at every step."""
    sides: Annotated[list[Patterns], Field(min_length=2, max_length=2)] | None = None
    """The two sides, as lists of patterns like `"red_*"`. By default the two agents, name stems, or groups."""
