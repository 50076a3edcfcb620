"""The settings, pacing and command mode of the algorithms that learn from a replay, round by round."""

import math
from typing import Annotated

from pydantic import Field, model_validator

from muster.core.config.schedule import FractionSchedule, Schedule
from muster.core.config.section import Count, Fraction, Positive, Section
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters, Pacing
from muster.policy.learning.gradients import GradientSettings
from muster.policy.settings import TapedSettings, scheduled_rates


class BufferSettings(Section):
    size: Annotated[int, Field(ge=1, le=10**9)] = 100_000
    """Observations kept. An episode has one more of them than it has steps."""
    prioritized: bool = False
    """Draw steps by their last error (Schaul et al. 2016)."""
    priority_exponent: Annotated[float, Field(ge=0, le=10)] = 0.6
    """If prioritized: 0 is uniform, and 1 is in proportion to the error. At most 10."""
    importance_exponent: FractionSchedule = Schedule.constant(0.4)
    """If prioritized: how much of the bias the loss corrects, from 0 to 1."""


class ReplayCollect(Section):
    steps: Count = 128
    """Env steps in a round, over all collectors. Collectors get new weights once a round."""
    warmup_steps: Annotated[int, Field(ge=0)] = 1000
    """Env steps taken at random before the first update."""


class ReplayLearn(GradientSettings):
    batch_size: Count = 64
    """Steps in a minibatch."""
    updates_per_step: Positive = 0.25
    """Gradient steps per env step after the warm-up, whatever the collectors' speed."""
    learning_rate: Schedule = Schedule.constant(1e-3)
    max_grad_norm: Positive | None = 10.0
    n_step: Annotated[int, Field(ge=1, le=1000)] = 1
    """Rewards summed before a target bootstraps."""
    replay: BufferSettings = BufferSettings()


class ReplaySettings(TapedSettings):
    gamma: Fraction = 0.99
    collect: ReplayCollect = ReplayCollect()
    learn: ReplayLearn = ReplayLearn()

    @model_validator(mode="after")
    def _check_size(self) -> "ReplaySettings":
        if self.learn.replay.size < 4 * self.collect.steps:
            raise ValueError(f"learn.replay.size must be at least 4 rounds of collect.steps: {4 * self.collect.steps}.")
        return self


def replay_pacing(settings: ReplaySettings) -> Pacing:
    """Collectors may be one round ahead of the learner, and no more. That is what holds the replay ratio."""
    return Pacing(steps=settings.collect.steps, max_lag=1, is_replayed=True)


def replay_command(settings: ReplaySettings, counters: Counters) -> Command:
    """Command mode: the schedules, whether this round is warm-up, and the updates that it earns."""

    def earned(env_steps: int) -> int:
        return math.floor(settings.learn.updates_per_step * max(0, env_steps - settings.collect.warmup_steps) + 1e-9)

    return scheduled_rates(settings, counters) | {
        "is_warmup": float(counters.env_steps < settings.collect.warmup_steps),
        "round_updates": float(earned(counters.env_steps + counters.steps) - earned(counters.env_steps)),
    }
