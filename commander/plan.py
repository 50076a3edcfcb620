"""What the commander is told about a run before it starts."""

from dataclasses import dataclass

from muster.core.pacing import CommandMode, Pacing
from muster.core.settings import Settings


@dataclass(frozen=True)
class Plan:
    settings: Settings
    pacing: Pacing
    command: CommandMode
    eval_episodes: int
    eval_every_steps: int | None
    lease_seconds: float
