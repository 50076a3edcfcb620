"""The networks, settings and acting that off-policy actor-critics share. Box actions lie between -1 and 1."""

from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, Affects, Count, Positive
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.contract import ActMode, Shared
from muster.policy.networks.layers import Dense, Perception
from muster.policy.replay.rounds import ReplayCollect, ReplayLearn
from muster.policy.settings import Activation, CriticInputs, Width, WithMemory
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs


class ModelSettings(CriticInputs, WithMemory):
    hidden: list[Width] = Field(default=[256, 256])
    """The dense layers of the actor."""
    critic_hidden: list[Width] | None = None
    """The dense layers of each critic. By default `hidden`."""
    activation: Activation = "relu"


class ContinuousCollect(ReplayCollect):
    steps: Annotated[Count, MAY_CHANGE] = 32


class ContinuousLearn(ReplayLearn):
    batch_size: Annotated[Count, MAY_CHANGE] = 256
    updates_per_step: Annotated[Positive, MAY_CHANGE] = 1.0
    learning_rate: Schedule = Schedule.constant(3e-4)
    critic_learning_rate: Schedule | None = None
    """The critics' learning rate. By default `learning_rate`."""
    max_grad_norm: Annotated[Positive | None, MAY_CHANGE] = None
    critics: Annotated[int, Field(ge=1, le=32), Affects.ACTING] = 2
    """The number of Q networks. Targets use the lowest of their values."""
    target_rate: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 0.005
    """How far a target network moves toward its source at each update."""


def check_actions(algorithm: str, spaces: Spaces) -> None:
    if spaces.action.kind != "box" or not np.isfinite(spaces.action.bounds).all():
        raise ConfigError(
            f"policy.type: {algorithm!r} needs Box actions with finite bounds, but the env has {spaces.action}. "
            "Use 'ppo', or 'efficient_dqn', 'dqn' or 'sac' for Discrete actions."
        )


def random_in_warmup(action: Tensor, command: Command) -> Tensor:
    """Return the action, or a uniform one in the warm-up. It does not branch, so one tape serves for both."""
    return action + command["is_warmup"] * (torch.empty_like(action).uniform_(-1, 1) - action)


class _OnTorso(nn.Module):
    def __init__(self, spaces: Spaces, model: ModelSettings, *, for_critic: bool) -> None:
        super().__init__()
        self.torso = Perception(spaces, model, for_critic=for_critic)

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        """Load the weights. Older snapshots and checkpoints have the encoder outside the torso."""
        for key in [key for key in state if key.startswith(f"{prefix}encoder.")]:
            state[f"{prefix}torso.{key.removeprefix(prefix)}"] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *rest)


class ActorNetwork(_OnTorso):
    def __init__(self, spaces: Spaces, model: ModelSettings, outputs: int, *, for_critic: bool = False) -> None:
        super().__init__(spaces, model, for_critic=for_critic)
        self.dense = Dense([self.torso.size, *model.hidden, outputs], model.activation, output_gain=0.01)

    def forward(self, inputs: Inputs) -> Tensor:
        return self.dense.forward(self.torso.forward(inputs)[0])


class Critics(_OnTorso):
    """Several estimates of Q(s, a), on one torso."""

    def __init__(self, spaces: Spaces, model: ModelSettings, count: int) -> None:
        super().__init__(spaces, model, for_critic=True)
        hidden = model.hidden if model.critic_hidden is None else model.critic_hidden
        self._is_discrete = spaces.action.kind == "discrete"
        if self._is_discrete:
            sizes = [self.torso.size, *hidden, *spaces.action.choices]
        else:
            sizes = [self.torso.size + spaces.action.size, *hidden, 1]
        self.members = nn.ModuleList(Dense(sizes, model.activation, output_gain=0.1) for _ in range(count))

    def forward(self, inputs: Inputs, action: Tensor, count: int | None = None) -> Tensor:
        """Return Q [rows, critics], of all critics or of the first `count`."""
        if self._is_discrete:
            return torch.cat([q.gather(1, action.unsqueeze(1)) for q in self.of_all_actions(inputs)[:count]], 1)
        features = torch.cat([self.torso.forward(inputs)[0], action], 1)
        by_critic = torch.cat([member.forward(features).T for member in list(self.members)[:count]])
        return by_critic.T  # a reduction over the critics is then a few long loops

    def of_all_actions(self, inputs: Inputs) -> list[Tensor]:
        """Return each critic's Q [rows, actions], for a Discrete space."""
        features, _ = self.torso.forward(inputs)
        return [member.forward(features) for member in self.members]


def shared_critics(critics: Any) -> Shared:
    """Declare the critics. Act modes read them only if they have a memory to keep up."""
    return Shared(critics, read_by=["collect", "eval"] if critics.torso.memory_size else [])


class ActorMode(ActMode[Any]):
    """An act mode on the shared `actor`, which has a `torso` and then `dense` layers."""

    def __init__(self, settings: Any, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.actor = state["actor"]
        self._critic_torso = None
        if settings.sequence_length is not None:
            self._critic_torso = None if spaces.privileged else state["critics"].torso
            self.memory_size = self.actor.torso.memory_size * (1 if spaces.privileged else 2)

    def outputs(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Return the actor's outputs, and the new memory of the actor and the critics."""
        features, memory = self.actor.torso.forward(inputs)
        if self._critic_torso is not None:
            memory = torch.cat([memory, self._critic_torso.forward(inputs)[1]], 1)
        return self.actor.dense.forward(features), memory


class CriticEval(ActorMode):
    def value(self, inputs: Inputs) -> Tensor:
        """Return the lowest critic's Q for the action that the policy would take."""
        critics: Critics = self.state["critics"]
        return critics.forward(inputs, self.act(inputs, {}).action).amin(1)
