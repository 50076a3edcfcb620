"""The networks and settings that SAC and TD3 have in common. Box actions lie between -1 and 1."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from muster.core.config.schedule import Schedule
from muster.core.config.section import Count, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.contract import ActMode
from muster.policy.networks.encoders import build_encoder
from muster.policy.networks.layers import Dense
from muster.policy.replay.rounds import ReplayLearn
from muster.policy.settings import Activation, FeedForward, Width
from muster.policy.tensors import Inputs


class ModelSettings(FeedForward):
    hidden: list[Width] = Field(default=[256, 256])
    """The dense layers of the actor."""
    critic_hidden: list[Width] | None = None
    """The dense layers of each critic. By default `hidden`."""
    activation: Activation = "relu"


class ContinuousLearn(ReplayLearn):
    batch_size: Count = 256
    updates_per_step: Positive = 1.0
    learning_rate: Schedule = Schedule.constant(3e-4)
    critic_learning_rate: Schedule | None = None
    """By default `learning_rate`."""
    max_grad_norm: Positive | None = None
    critics: Annotated[int, Field(ge=1, le=32)] = 2
    """Targets use the lowest of their values."""
    target_rate: Annotated[float, Field(gt=0, le=1)] = 0.005
    """How far a target network moves toward its source at each update."""


def check_actions(algorithm: str, spaces: Spaces) -> None:
    if spaces.action.kind != "box" or not np.isfinite(spaces.action.bounds).all():
        raise ConfigError(
            f"policy.type: {algorithm!r} needs Box actions with finite bounds, but the env has {spaces.action}. "
            "Use 'ppo', or 'dqn' or 'sac' for Discrete actions."
        )


def random_in_warmup(action: Tensor, command: Command) -> Tensor:
    """A blend and not a branch, so that one tape serves for both."""
    return action + command["is_warmup"] * (torch.empty_like(action).uniform_(-1, 1) - action)


class ActorNetwork(nn.Module):
    def __init__(self, spaces: Spaces, model: FeedForward, outputs: int) -> None:
        super().__init__()
        self.encoder, features = build_encoder(spaces.observation, model.encoder)
        self.dense = Dense([features, *model.hidden, outputs], model.activation, output_gain=0.01)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.dense.forward(self.encoder.forward(inputs.observation))


class Critics(nn.Module):
    """Several estimates of Q(s, a), on one encoder."""

    def __init__(self, spaces: Spaces, model: ModelSettings, count: int) -> None:
        super().__init__()
        self.encoder, features = build_encoder(spaces.observation, model.encoder)
        hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
        self._is_discrete = spaces.action.kind == "discrete"
        sizes = (
            [features, *hidden, *spaces.action.choices]
            if self._is_discrete
            else [features + spaces.action.size, *hidden, 1]
        )
        self.members = nn.ModuleList(Dense(sizes, model.activation, output_gain=0.1) for _ in range(count))

    def forward(self, inputs: Inputs, action: Tensor, count: int | None = None) -> Tensor:
        """[rows, critics], or the first `count` of those."""
        if self._is_discrete:
            return torch.cat([q.gather(1, action.unsqueeze(1)) for q in self.of_all_actions(inputs)[:count]], 1)
        features = torch.cat([self.encoder.forward(inputs.observation), action], 1)
        by_critic = torch.cat([member.forward(features).T for member in list(self.members)[:count]])
        return by_critic.T  # a reduction over the critics is then a few long loops

    def of_all_actions(self, inputs: Inputs) -> list[Tensor]:
        """Each critic's [rows, actions], for a Discrete space."""
        features = self.encoder.forward(inputs.observation)
        return [member.forward(features) for member in self.members]


class CriticEval(ActMode[Any]):
    def value(self, inputs: Inputs) -> Tensor:
        """The lowest critic's, for the action that it would take."""
        critics: Critics = self.state["critics"]
        return critics.forward(inputs, self.act(inputs, {}).action).amin(1)
