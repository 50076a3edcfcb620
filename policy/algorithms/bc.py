"""Behavioural cloning: maximum likelihood of the demonstrated actions.

It has PPO's networks, so that PPO can start from it. Collectors play the clone meanwhile. Their steps are never learned
from: they pace the run, and show its return.
"""

import math
from dataclasses import replace
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Count, Positive
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters, Pacing
from muster.policy.algorithms import actor_critic
from muster.policy.algorithms.commands import check_command
from muster.policy.contract import ActMode, LearnMode, Policy
from muster.policy.learning.batch import Batch
from muster.policy.learning.gradients import GradientSettings
from muster.policy.learning.maths import mean_metrics
from muster.policy.networks.layers import ActorCritic
from muster.policy.replay.rounds import round_updates
from muster.policy.settings import ActorCriticModel, DemonstrationSettings, Evaluation, scheduled_rates
from muster.policy.state import SharedState
from muster.policy.tape import taped, untaped
from muster.policy.tensors import Inputs, Tensors

MIN_STD = 0.1
"""Of Box actions. The likeliest is 0 for a teacher without noise, and then nothing could be learned on top."""
_PIECE_STEPS, _UPDATES_AT_ONCE, _HELD_OUT_PIECES = 16, 32, 512


class CollectSettings(actor_critic.CollectSettings):
    steps: Count = 250
    """Env steps in a round, over all collectors."""


class LearnSettings(GradientSettings):
    batch_size: Count = 256
    """Steps in a minibatch."""
    updates_per_step: Positive = 1.0
    """Gradient steps per env step. Raise it if the env is slow."""
    learning_rate: Schedule = Schedule.constant(1e-3)
    held_out_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """Of the episodes, rounded up. They give `held_out_loss`, and are not learned from."""


class EvalSettings(Evaluation):
    every_steps: Annotated[Count | None, MAY_CHANGE] = 1000


class Settings(DemonstrationSettings):
    model: ActorCriticModel = ActorCriticModel()
    collect: CollectSettings = CollectSettings()
    learn: LearnSettings = LearnSettings()
    eval: EvalSettings = EvalSettings()

    @model_validator(mode="after")
    def _check_demonstrations(self) -> "Settings":
        if self.demonstrations is None:
            raise ValueError("'bc' needs demonstrations: a Minari dataset, such as `muster eval --record` writes.")
        return self


def command(settings: Settings, counters: Counters) -> Command:
    return scheduled_rates(settings, counters) | round_updates(settings.learn.updates_per_step, 0, counters)


class Eval(actor_critic.Eval):
    value = ActMode.value  # its critic is never trained


class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: ActorCritic = state["network"]
        self.optimizer = settings.learn.optimizer(self.network.parameter_groups()[0])
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch, command: Command) -> Tensors:
        check_command(self, command)
        shown, size = self.pieces(), self.settings.learn.batch_size
        episodes = int(shown.stream[-1]) + 1
        count = min(episodes - 1, math.ceil(self.settings.learn.held_out_share * episodes))
        is_held_out = np.isin(shown.stream, np.random.default_rng(0).permutation(episodes)[:count])

        updates: list[Tensors] = []
        while left := min(_UPDATES_AT_ONCE, int(command["round_updates"]) - len(updates)):
            pieces = np.random.choice(np.flatnonzero(~is_held_out), math.ceil(left * size / shown.length.mean()))
            drawn = Batch(shown.select(pieces), self.state)
            for inputs, columns in drawn.minibatches(drawn.steps / left, action=drawn.action):
                updates.append(self.taped_update(inputs, columns["action"], command["learning_rate"]))
            if self.network.memory_size:
                shown = self.pieces()
        if not len(pieces := np.flatnonzero(is_held_out)):
            return mean_metrics(updates)

        held_out = Batch(shown.select(pieces[:: math.ceil(len(pieces) / _HELD_OUT_PIECES)]), self.state)
        with torch.no_grad():
            log_prob = self.network.act(held_out.inputs)[0].log_prob(held_out.action_by_row)[held_out.rows]
        return mean_metrics(updates) | {"held_out_loss": -log_prob.mean()}

    def pieces(self) -> Fragment:
        """For a recurrent network, each with the memory that the present weights would have reached there."""
        assert self.state.demonstrations is not None
        shown = self.state.demonstrations.cut(self.settings.sequence_length or _PIECE_STEPS)
        if not (size := self.network.memory_size):
            return shown
        return replace(
            shown, memory=Batch(shown, self.state).memories(lambda inputs: self.network.act(inputs)[1], size)
        )

    def update(self, inputs: Inputs, action: Tensor, rate: float) -> Tensors:
        loss = -self.network.act(inputs)[0].log_prob(action).mean()
        self.optimizer.step(loss, rate)
        self.keep_noise()
        return {"loss": loss.detach()}

    @untaped
    def keep_noise(self) -> None:
        for log_std in self.network.distribution.parameters():
            log_std.data.clamp_(min=math.log(min(MIN_STD, self.settings.collect.initial_std)))


BC = Policy(
    settings=Settings,
    state=actor_critic.shared_state,  # type: ignore[arg-type]
    pacing=lambda settings: Pacing(steps=settings.collect.steps, max_lag=1, is_replayed=True, is_offline=True),
    learn=Learn,
    collect=actor_critic.Collect,
    eval=Eval,
    command=command,
)
