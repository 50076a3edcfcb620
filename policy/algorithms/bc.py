"""Behavioural cloning: maximum likelihood of the demonstrated actions.

It has PPO's networks, so that PPO can start from it. It collects nothing, so the run is paced by its updates.
"""

import math
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Count, Positive
from muster.core.data.archive import Array
from muster.core.data.fragment import End, Fragment, ranges
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Pacing
from muster.policy.algorithms import actor_critic
from muster.policy.algorithms.commands import check_command
from muster.policy.contract import ActMode, LearnMode, Policy
from muster.policy.learning.batch import Batch
from muster.policy.learning.gradients import GradientSettings
from muster.policy.learning.maths import mean_metrics
from muster.policy.networks.layers import ActorCritic
from muster.policy.replay.rounds import offline_command
from muster.policy.settings import ActorCriticModel, DemonstrationSettings, Evaluation
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped, untaped
from muster.policy.tensors import Inputs, Tensors

MIN_STD = 0.1
"""The least deviation of Box actions. A teacher without noise would give 0, and PPO could not explore from there."""
_PIECE_STEPS, _UPDATES_AT_ONCE, _HELD_OUT_STEPS = 16, 32, 8192
_STEPS_PASSED_OVER = 4
"""For a recurrent network: the steps whose memory is computed, for each that is learned from."""


class CollectSettings(actor_critic.CollectSettings):
    steps: Annotated[Count, MAY_CHANGE] = 250
    """Updates from one version to the next."""


class LearnSettings(GradientSettings):
    batch_size: Annotated[Count, MAY_CHANGE] = 256
    """Steps in a minibatch."""
    updates_per_step: Annotated[Positive, MAY_CHANGE] = 1.0
    """Gradient steps for each step that `collect.steps`, `eval.every_steps` and `stop.env_steps` count."""
    learning_rate: Schedule = Schedule.constant(1e-3)
    held_out_share: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    """The share of the episodes, rounded up, that give `held_out_loss` and are not learned from."""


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
            raise ValueError("'bc' needs demonstrations: a run folder, or a Minari dataset.")
        return self


@tapeable
class Eval(actor_critic.Eval):
    value = ActMode.value  # its critic is never trained


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: ActorCritic = state["network"]
        self.optimizer = settings.learn.optimizer(self.network.parameter_groups()[0])
        self.taped_update = taped(self, self.update)
        self.episodes()

    def episodes(self) -> Fragment:
        """Return the demonstrations. As an attribute they would be in every checkpoint."""
        return self.state.context.dataset(str(self.settings.demonstrations))

    def learn(self, batch: None, command: Command) -> Tensors:
        check_command(self, command)
        length, size = self.episodes().length, self.settings.learn.batch_size
        count = min(len(length) - 1, math.ceil(self.settings.learn.held_out_share * len(length)))
        held_out, learned = np.split(np.random.default_rng(0).permutation(len(length)), [count])

        updates: list[Tensors] = []
        while left := min(_UPDATES_AT_ONCE, self.state.context.updates_due(command) - len(updates)):
            drawn = self.draw(learned, left * size, np.random)
            for inputs, columns in drawn.minibatches(drawn.steps / left, action=drawn.action):
                updates.append(self.taped_update(inputs, columns["action"], command["learning_rate"]))
        if not count:
            return mean_metrics(updates)

        drawn = self.draw(held_out, min(_HELD_OUT_STEPS, length[held_out].sum()), np.random.RandomState(0))
        with torch.no_grad():
            log_prob = self.network.act(drawn.inputs)[0].log_prob(drawn.action_by_row)[drawn.rows]
        return mean_metrics(updates) | {"held_out_loss": -log_prob.mean()}

    def draw(self, episodes: Array, steps: int, random: Any) -> Batch:
        """Draw about this many steps of these episodes, in pieces that are all equally likely.

        A recurrent network needs the memory that its present weights would have reached before each piece. That takes
        a pass over the episode, so its pieces come from a few episodes at a time.
        """
        shown, longest = self.episodes(), self.settings.sequence_length or _PIECE_STEPS
        pieces, total = -(-shown.length // longest), shown.length[episodes].sum()
        count = sources = math.ceil(steps * pieces[episodes].sum() / total)
        if self.network.memory_size:
            sources = min(count, math.ceil(_STEPS_PASSED_OVER * steps * len(episodes) / total))
        chosen = np.resize(random.choice(episodes, sources, p=pieces[episodes] / pieces[episodes].sum()), count)
        index = random.randint(pieces[chosen])
        if not self.network.memory_size:
            return Batch(_excerpts(shown, chosen, index * longest, longest), self.state)
        distinct, which = np.unique(chosen, return_inverse=True)
        cut = shown.select(distinct).cut(longest)
        memory = Batch(cut, self.state).memories(lambda inputs: self.network.act(inputs)[1], self.network.memory_size)
        first_pieces = np.flatnonzero(cut.first_step == 0)
        return Batch(replace(cut, memory=memory).select(first_pieces[which] + index), self.state)

    def update(self, inputs: Inputs, action: Tensor, rate: float) -> Tensors:
        loss = -self.network.act(inputs)[0].log_prob(action).mean()
        self.optimizer.step(loss, rate)
        self.keep_noise()
        return {"loss": loss.detach()}

    @untaped
    def keep_noise(self) -> None:
        for log_std in self.network.distribution.parameters():
            log_std.data.clamp_(min=math.log(min(MIN_STD, self.settings.collect.initial_std)))


def _excerpts(episodes: Fragment, chosen: Array, first_step: Array, longest: int) -> Fragment:
    """Return a piece of each chosen episode. Only its own rows are copied."""
    length = np.minimum(longest, episodes.length[chosen] - first_step)
    rows = ranges(episodes.first_rows[chosen] + first_step, length + 1)
    steps = ranges(episodes.starts[chosen] + first_step, length)
    observation = {name: part[rows] for name, part in episodes.observation.items()}
    end = np.where(first_step + length < episodes.length[chosen], End.CUT, episodes.end[chosen])
    per_piece = length, end, chosen, first_step, episodes.version[chosen], episodes.memory[chosen]
    return Fragment(observation, episodes.action[steps], episodes.reward[steps], {}, *per_piece)


BC = Policy(
    settings=Settings,
    state=actor_critic.shared_state,  # type: ignore[arg-type]
    pacing=lambda settings: Pacing(updates=settings.collect.steps),
    learn=Learn,
    collect=actor_critic.Collect,
    eval=Eval,
    command=offline_command,
)
