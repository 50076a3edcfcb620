"""The settings, pacing and command mode of the algorithms that learn from a replay, round by round."""

import math
from dataclasses import replace
from pathlib import PurePath
from typing import Annotated, Any

from pydantic import Field, field_validator, model_validator

from muster.core.config.combinations import Unfit
from muster.core.config.schedule import FractionSchedule, Schedule
from muster.core.config.section import MAY_CHANGE, Count, Fraction, Positive, Section
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters, Pacing
from muster.policy.learning.gradients import GradientSettings
from muster.policy.settings import EXPERIENCE, DemonstrationSettings, scheduled_rates

HINDSIGHT = "policy.learn.replay.hindsight"


class HindsightSettings(Section):
    goals: Annotated[int, Field(ge=1, le=1000), MAY_CHANGE] = 4
    """Steps that are drawn with a new goal, for each that keeps its own."""
    reward: Any = None
    """The reward function `(achieved_goal, desired_goal, info)`. By default the env's `compute_reward`."""
    terminated: Any = None
    """A function like `reward`, for termination. By default `compute_terminated`, or inferred from the rewards."""


class BufferSettings(Section):
    size: Annotated[int, Field(ge=1, le=10**9), MAY_CHANGE] = 100_000
    """Observations kept, or all of `policy.experience` if that has more. A resume may raise it, but not lower it."""
    recency: Annotated[float, Field(ge=0, le=10), MAY_CHANGE] = 0.0
    """A step's chance to be drawn grows with its rank, from oldest to newest, to this power. 0 draws all alike."""
    prioritized: bool = False
    """Draw steps by their last error (Schaul et al. 2016)."""
    priority_exponent: Annotated[float, Field(ge=0, le=10)] = 0.6
    """How much priorities count: 0 is uniform, and 1 is in proportion to the error. At most 10."""
    importance_exponent: FractionSchedule = Schedule.constant(0.4)
    """How much of the bias of prioritized draws the loss corrects, from 0 to 1."""
    hindsight: HindsightSettings | None = None
    """True or a dict, for an env with goals: also learn from steps as if what came of them had been the goal."""
    demonstration_share: Annotated[float, Field(gt=0, lt=1), MAY_CHANGE] = 0.25
    """The share of every minibatch that is drawn from `policy.demonstrations`."""

    @field_validator("hindsight", mode="before")
    @classmethod
    def _from_truth_value(cls, given: Any) -> Any:
        return {} if given is True else None if given is False else given


class ReplayCollect(Section):
    steps: Annotated[Count, MAY_CHANGE] = 128
    """Env steps in a round, over all collectors. Collectors get new weights once a round."""
    warmup_steps: Annotated[int, Field(ge=0), MAY_CHANGE] = 1000
    """Steps before the first update, with those of `experience`. They are random, unless the policy starts trained."""


class ReplayLearn(GradientSettings):
    batch_size: Annotated[Count, MAY_CHANGE] = 64
    """Steps in a minibatch."""
    updates_per_step: Annotated[Positive, MAY_CHANGE] = 0.25
    """Gradient steps per env step after the warm-up, whatever the collectors' speed."""
    initial_updates: Annotated[int, Field(ge=0, le=10**15)] = 0
    """Gradient steps on `policy.experience` before the first env step. The policy then never acts at random."""
    learning_rate: Schedule = Schedule.constant(1e-3)
    max_grad_norm: Annotated[Positive | None, MAY_CHANGE] = 10.0
    n_step: Annotated[Annotated[int, Field(ge=1, le=1000)] | None, MAY_CHANGE] = 1
    """Rewards summed before a target bootstraps. None is 3 while the replay holds a termination, and otherwise 1."""
    burn_in: Annotated[int, Field(ge=0, le=10_000)] = 0
    """For a recurrent model: steps before each sequence that refresh its memory, and have no loss."""
    replay: BufferSettings = BufferSettings()


class ReplaySettings(DemonstrationSettings):
    experience: list[Annotated[str, Field(min_length=1)]] = Field(default=[])
    """Run folders and Minari datasets on the learner's machine, whose steps are in the replay from the start."""
    gamma: Fraction = 0.99
    collect: ReplayCollect = ReplayCollect()
    learn: ReplayLearn = ReplayLearn()

    @property
    def starts_trained(self) -> bool:
        return self.init_from is not None or self.learn.initial_updates > 0

    @property
    def sources(self) -> dict[str, list[str]]:
        return ({EXPERIENCE: self.experience} if self.experience else {}) | super().sources

    @field_validator("experience", mode="before")
    @classmethod
    def _as_list_of_text(cls, given: Any) -> Any:
        names = given if isinstance(given, list | tuple) else [] if given is None else [given]
        return [str(name) if isinstance(name, PurePath) else name for name in names]

    @model_validator(mode="after")
    def _check_size(self) -> "ReplaySettings":
        if self.learn.replay.size < 4 * self.collect.steps:
            raise ValueError(f"learn.replay.size must be at least 4 rounds of collect.steps: {4 * self.collect.steps}.")
        return self

    @model_validator(mode="after")
    def _check_combination(self) -> "ReplaySettings":
        learn, is_recurrent = self.learn, self.sequence_length is not None
        Unfit.HINDSIGHT_RECURRENT.refuse_if(is_recurrent and learn.replay.hindsight is not None)
        Unfit.EXPERIENCE_CENTRAL_CRITIC.refuse_if(self.experience and self.has_central_critic)
        if learn.burn_in and not is_recurrent:
            raise ValueError("learn.burn_in needs model.recurrent.")
        if learn.initial_updates and not self.experience:
            raise ValueError(
                f"learn.initial_updates is {learn.initial_updates}, but there are no steps to take them on. "
                f"Name an earlier run or a dataset in {EXPERIENCE}."
            )
        if self.demonstrations is None:
            return self
        Unfit.DEMONSTRATIONS_RECURRENT.refuse_if(is_recurrent)
        if not 0 < round(learn.replay.demonstration_share * learn.batch_size) < learn.batch_size:
            raise ValueError("learn.replay.demonstration_share of learn.batch_size is no step, or all of them.")
        return self


def replay_pacing(settings: ReplaySettings) -> Pacing:
    """Return a pacing in which collectors are at most one round ahead, which holds the replay ratio."""
    return Pacing(
        steps=settings.collect.steps, max_lag=1, is_replayed=True, initial_updates=settings.learn.initial_updates
    )


def replay_command(settings: ReplaySettings, counters: Counters) -> Command:
    """Return a round's command: the schedules, whether it acts at random, and the updates that it earns."""
    warmup_steps = max(0, settings.collect.warmup_steps - counters.prior_steps)
    is_warmup = counters.env_steps < warmup_steps and not settings.starts_trained
    updates = round_updates(settings.learn.updates_per_step, warmup_steps, counters)
    if counters.updates:  # the initial ones
        updates = {"round_updates": float(counters.updates)}
    return scheduled_rates(settings, counters) | {"is_warmup": float(is_warmup)} | updates


def offline_command(settings: Any, counters: Counters) -> Command:
    """Return the command of a policy that is paced by updates, and has `learn.updates_per_step`."""
    as_steps = replace(counters, steps=counters.updates)
    return scheduled_rates(settings, counters) | round_updates(settings.learn.updates_per_step, 0, as_steps)


def round_updates(updates_per_step: float, warmup_steps: int, counters: Counters) -> Command:
    def earned(env_steps: int) -> int:
        return math.floor(updates_per_step * max(0, env_steps - warmup_steps) + 1e-9)

    return {"round_updates": float(earned(counters.env_steps + counters.steps) - earned(counters.env_steps))}
