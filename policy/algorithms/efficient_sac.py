"""Soft actor-critic for few env steps: normalized networks, categorical critics, and rewards scaled by the returns.

The recipe is that of XQC (Palenicek et al. 2026), at a smaller size, and with more weight on recent steps.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from muster.core.config.section import MAY_CHANGE, Affects, Count, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.algorithms import continuous
from muster.policy.algorithms.commands import check_command
from muster.policy.algorithms.continuous import ActorMode, CriticEval, check_actions, random_in_warmup, shared_critics
from muster.policy.algorithms.efficient import (
    EfficientCollect,
    EfficientLearn,
    EfficientSettings,
    Search,
    efficient_pacing,
)
from muster.policy.algorithms.sac import Temperature, target_entropy
from muster.policy.contract import Decision, LearnMode, Policy, Shared
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import mean_metrics
from muster.policy.learning.optimizer import Optimizer
from muster.policy.networks.distributions import Gaussian
from muster.policy.networks.layers import Perception
from muster.policy.networks.normalized import NormalizedDense, normalize_weights
from muster.policy.networks.target import Target
from muster.policy.networks.values import CategoricalValue
from muster.policy.observations.normalizers import ReturnScale
from muster.policy.replay.buffer import Replay, Sample
from muster.policy.replay.rounds import BufferSettings, replay_command
from muster.policy.settings import Width
from muster.policy.state import SharedState
from muster.policy.tape import tapeable, taped
from muster.policy.tensors import Inputs, Tensors

LOG_STD_RANGE = (-10.0, 2.0)
ENTROPY_FOR_EACH_ENTRY = -1 / 6
RANDOM_STD = 2.0
"""The deviation of a random action before tanh. Most are then near a bound, where they move a system furthest."""


class ModelSettings(continuous.ModelSettings):
    hidden: list[Width] = Field(default=[128, 128])
    critic_hidden: list[Width] | None = Field(default=[128, 128, 128])


class RecentFirst(BufferSettings):
    recency: Annotated[float, Field(ge=0, le=10), MAY_CHANGE] = 2.0


class LearnSettings(EfficientLearn):
    replay: RecentFirst = RecentFirst()
    target_rate: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 0.05
    updates_per_step: Annotated[Positive, MAY_CHANGE] = 2.0
    n_step: Annotated[Annotated[int, Field(ge=1, le=1000)] | None, MAY_CHANGE] = None
    critics: Annotated[int, Field(ge=1, le=32), Affects.ACTING] = 2
    """The number of Q networks. A target is the whole distribution of the one with the lowest mean."""
    actor_every_updates: Annotated[Count, MAY_CHANGE] = 2
    """Critic updates for each update of the actor and the temperature."""
    initial_temperature: Positive = 0.01
    """The weight of entropy against the scaled reward, at the start."""
    target_entropy: Annotated[float | None, MAY_CHANGE] = None
    """The entropy that the temperature aims for. By default -1/6 for each entry of the action."""


class Settings(EfficientSettings):
    model: ModelSettings = ModelSettings()
    collect: EfficientCollect = EfficientCollect()
    learn: LearnSettings = LearnSettings()


def before_squashing(outputs: Tensor) -> Gaussian:
    mean, log_std = outputs.chunk(2, dim=1)
    return Gaussian(mean, log_std.clamp(*LOG_STD_RANGE))


class Actor(nn.Module):
    def __init__(self, spaces: Spaces, model: ModelSettings) -> None:
        super().__init__()
        self.torso = Perception(spaces, model)
        sizes = [self.torso.size, *model.hidden, 2 * spaces.action.size]
        self.dense = NormalizedDense(sizes, model.activation)

    def sample(self, inputs: Inputs, in_batch: bool = False) -> tuple[Tensor, Tensor]:
        """Return an action for each row, and its log-density."""
        return before_squashing(self.dense.forward(self.torso.forward(inputs)[0], in_batch)).squashed_sample()


class Critics(nn.Module):
    """Several distributions of the scaled return of (s, a), on one torso."""

    def __init__(self, spaces: Spaces, model: ModelSettings, learn: LearnSettings) -> None:
        super().__init__()
        self.torso, self.value = Perception(spaces, model, for_critic=True), CategoricalValue(learn.bins)
        hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
        sizes = [self.torso.size + spaces.action.size, *hidden, learn.bins]
        self.members = nn.ModuleList(NormalizedDense(sizes, model.activation) for _ in range(learn.critics))

    def logits(self, inputs: Inputs, action: Tensor, in_batch: bool = False) -> Tensor:
        """Return [critics, rows, bins]."""
        features = torch.cat([self.torso.forward(inputs)[0], action], 1)
        return torch.stack([member.forward(features, in_batch) for member in self.members]) + self.value.prior

    def forward(self, inputs: Inputs, action: Tensor) -> Tensor:
        """Return the mean Q [rows, critics]."""
        return self.value.mean(self.logits(inputs, action)).T


@tapeable
def shared_state(settings: Settings, spaces: Spaces) -> dict[str, Shared]:
    check_actions("efficient_sac", spaces)
    return {
        "actor": Shared(Actor(spaces, settings.model)),
        "critics": shared_critics(Critics(spaces, settings.model, settings.learn)),
        "temperature": Shared(Temperature(settings.learn.initial_temperature), read_by=[]),
        "return_scale": Shared(ReturnScale(), read_by=[]),
        "search": Shared(Search(), read_by=["collect"]),
    }


@tapeable
class Eval(CriticEval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        return Decision(before_squashing(outputs).mode().tanh(), memory)

    def value(self, inputs: Inputs) -> Tensor:
        scale: ReturnScale = self.state["return_scale"]
        return super().value(inputs) * scale.divisor


@tapeable
class Collect(ActorMode):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.search: Search = state["search"]
        self.memory_size += 2 + spaces.action.size

    def act(self, inputs: Inputs, command: Command) -> Decision:
        outputs, memory = self.outputs(inputs)
        own = before_squashing(outputs).sample()
        random, of_search = RANDOM_STD * torch.randn_like(own), inputs.memory[:, memory.shape[1] :]
        chosen, of_search = self.search.act(own, random, of_search, command)
        return Decision(random_in_warmup(chosen.tanh(), command), torch.cat([memory, of_search], 1))


@tapeable
class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        learn = settings.learn
        self.actor: Actor = state["actor"]
        self.critics: Critics = state["critics"]
        self.temperature: Temperature = state["temperature"]
        self.return_scale: ReturnScale = state["return_scale"]
        self.search: Search = state["search"]
        self.target = Target(self.critics, learn.target_rate)
        self.actor_optimizer = learn.optimizer(self.actor.parameters())
        self.critic_optimizer = learn.optimizer(self.critics.parameters())
        self.temperature_optimizer = Optimizer(self.temperature.parameters())
        target_entropy(learn.target_entropy, spaces)  # refuses an unreachable one before training starts
        self.replay = Replay(settings, spaces, state)
        self.taped_update = taped(self, self.update)

    def learn(self, batch: Batch | None, command: Command) -> Tensors:
        check_command(self, command)
        self.replay.add(batch)
        if not self.state.context.updates_due(command):
            return {}
        survey = self.replay.survey()
        self.return_scale.update(survey.returns)
        self.search.update(survey)
        metrics = []
        for sample in self.replay.samples(command):
            is_actors_turn = (self.critic_optimizer.steps + 1) % self.settings.learn.actor_every_updates == 0
            metrics.append(self.taped_update(sample, command, is_actors_turn))
        return mean_metrics(metrics) | {"return_scale": self.return_scale.divisor, "is_searching": self.search.is_on}

    def update(self, sample: Sample, command: Command, is_actors_turn: bool) -> Tensors:
        rate, temperature = command["learning_rate"], self.temperature.log.detach().exp()
        critic_loss = self.critic_loss(sample, temperature)
        self.critic_optimizer.step(critic_loss, rate)
        normalize_weights(self.critics)
        self.target.follow()
        if not is_actors_turn:
            return {"critic_loss": critic_loss.detach()}

        action, log_prob = self.actor.sample(sample.inputs, in_batch=True)
        actor_loss = (temperature * log_prob - self.critics.forward(sample.inputs, action).amin(1)).mean()
        self.actor_optimizer.step(actor_loss, rate)
        normalize_weights(self.actor)

        entropy = -log_prob.detach().mean()
        wanted = target_entropy(self.settings.learn.target_entropy, self.spaces, ENTROPY_FOR_EACH_ENTRY)
        self.temperature_optimizer.step(self.temperature.log * (entropy - command.get("target_entropy", wanted)), rate)
        losses = {"critic_loss": critic_loss.detach(), "actor_loss": actor_loss.detach()}
        return losses | {"entropy": entropy, "temperature": temperature}

    def critic_loss(self, sample: Sample, temperature: Tensor) -> Tensor:
        """Return the cross-entropy with the soft Bellman target.

        Stored and next actions go through the critics as one batch, so that both are normalized by the same statistics.
        """
        value, steps, inputs = self.critics.value, len(sample.action), sample.both_inputs
        with torch.no_grad():
            next_action, log_prob = self.actor.sample(sample.next_inputs)
            actions = torch.cat([sample.action, next_action])
            next_logits = self.target.network.logits(inputs, actions, in_batch=True)[:, steps:]
            lowest = value.mean(next_logits).argmin(0)
            next_logits = next_logits.take_along_dim(lowest[None, :, None], 0)[0]
            reward = self.return_scale.forward(sample.reward) - sample.discount * temperature * log_prob
            target = value.target(next_logits, reward, sample.discount)
        logits = self.critics.logits(inputs, actions, in_batch=True)[:, :steps]
        if self.settings.learn.replay.prioritized:
            self.replay.reprioritize(value.error(logits[0], target))
        return (sample.weight * value.loss(logits, target)).mean()


EFFICIENT_SAC = Policy(
    settings=Settings,
    state=shared_state,
    pacing=efficient_pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    command=replay_command,
)
