"""The settings and the exploration that `efficient_sac` and `efficient_dqn` have in common."""

from dataclasses import replace
from typing import Annotated

import torch
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from muster.core.config.schedule import FractionSchedule, Schedule
from muster.core.config.section import MAY_CHANGE, Affects, Count, Positive
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Pacing
from muster.policy.replay.rounds import ReplayCollect, ReplayLearn, ReplaySettings, replay_pacing
from muster.policy.replay.survey import Survey
from muster.policy.settings import Evaluation, PreprocessStep

_FEWEST_WINDOWS = 4
_LONGEST_RUN = 32
_MAX_ROUNDS_LEFT = 100
"""The most rounds for which a search goes on once it has found something, so that it finds that again."""


class EfficientCollect(ReplayCollect):
    steps: Annotated[Count, MAY_CHANGE] = 16
    random_share: FractionSchedule = Schedule.constant(0.5)
    """The share of steps in long runs of one random action, until a sparse reward has been found."""


class EfficientLearn(ReplayLearn):
    batch_size: Annotated[Count, MAY_CHANGE] = 128
    learning_rate: Schedule = Schedule.constant(1e-3)
    max_grad_norm: Annotated[Positive | None, MAY_CHANGE] = None
    bins: Annotated[int, Field(ge=2, le=1001), Affects.ACTING] = 51
    """The number of values over which a critic spreads the probability of a return."""
    target_rate: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 0.02
    """How far a target network moves toward its source at each update."""


class EfficientEvaluation(Evaluation):
    episodes: Annotated[int, Field(ge=1, le=100_000)] = 5
    every_steps: Annotated[Count | None, MAY_CHANGE] = 5000


class EfficientSettings(ReplaySettings):
    eval: EfficientEvaluation = EfficientEvaluation()

    @field_validator("preprocess")
    @classmethod
    def _end_with_normalize(cls, steps: list[PreprocessStep]) -> list[PreprocessStep]:
        if any(step.type == "normalize" for step in steps):
            return steps
        return [*steps, PreprocessStep.model_validate({"type": "normalize", "optional": True})]

    @model_validator(mode="after")
    def _check_batch_size(self) -> "EfficientSettings":
        if self.learn.batch_size < (least := _FEWEST_WINDOWS * (self.sequence_length or 1)):
            raise ValueError(
                f"learn.batch_size is {self.learn.batch_size}, but batch normalization needs {_FEWEST_WINDOWS} steps "
                f"or sequences of model.recurrent.sequence_length. Raise it to {least} at least."
            )
        return self


def efficient_pacing(settings: EfficientSettings) -> Pacing:
    """Return the pacing of a replay, with one env: a small budget then gives whole episodes."""
    return replace(replay_pacing(settings), envs=1)


class Search(nn.Module):
    """Looks for a sparse reward with long runs of one random action, for as long as no state is better than another.

    Noise that is drawn anew at each step cancels out, and never gets far (Dabney et al. 2021, "Temporally-extended
    epsilon-greedy exploration"). But long runs also throw a system over, so a task with a dense reward gets none.
    """

    rounds_left: Tensor
    """Each round that sees flat rewards adds one, and any other takes one away. At -1 the search is over for good."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("rounds_left", torch.zeros(()))

    @property
    def is_on(self) -> Tensor:
        return (self.rounds_left > 0).float()

    def update(self, survey: Survey) -> None:
        if self.rounds_left >= 0:
            self.rounds_left.add_(1 if survey.is_flat else -1).clamp_(max=_MAX_ROUNDS_LEFT)

    def act(self, own: Tensor, random: Tensor, memory: Tensor, command: Command) -> tuple[Tensor, Tensor]:
        """Return for each env the policy's `own` numbers [envs, size] or held `random` ones, and the new memory.

        `memory` is [envs, 2 + size]: the steps that a draw has left, whether it is used, and its numbers. A draw lasts
        n steps or more with the chance 1 / sqrt(n).
        """
        length, luck = torch.rand_like(memory[:, :2]).chunk(2, 1)
        steps = length.pow(-2).clamp(max=_LONGEST_RUN).floor()
        is_used = (luck < command["random_share"] * self.is_on).float()
        memory = torch.where(memory[:, :1] > 0, memory, torch.cat([steps, is_used, random], 1))
        chosen = torch.where(memory[:, 1:2] > 0, memory[:, 2:], own)
        return chosen, torch.cat([memory[:, :1] - 1, memory[:, 1:]], 1)
