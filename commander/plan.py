"""What the commander is told about a run before it starts."""

import math
from dataclasses import dataclass, field

from muster.core.config.controls import Curriculum
from muster.core.config.settings import Settings
from muster.core.protocol.pacing import CommandMode, Pacing


@dataclass(frozen=True)
class Plan:
    settings: Settings
    pacing: Pacing
    command: CommandMode
    eval_episodes: int
    eval_every_steps: int | None
    lease_seconds: float
    eval_score: str = "eval_return"
    best_by: str = "score"
    final_episodes: int = 0
    eval_episode_steps: int | None = None
    """`policy.eval.max_episode_steps`."""
    curriculum: Curriculum | None = None
    constraints: dict[str, float] = field(default_factory=dict)
    advice_on_updates: str = ""
    """The policy's settings that would make a learner faster, in words."""

    @property
    def is_serial(self) -> bool:
        """Whether the workers take turns in one process, and so cannot be lost."""
        return math.isinf(self.lease_seconds)
