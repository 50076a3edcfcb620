"""The building blocks that algorithms make their networks from."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.policy.networks.distributions import Distribution, DistributionHead
from muster.policy.networks.encoders import build_encoder
from muster.policy.settings import ActorCriticModel, FeedForward, Recurrent, WithMemory
from muster.policy.tensors import Inputs


def activation_named(name: str) -> Callable[[Tensor], Tensor]:
    """Return the activation function of this name, which may write over its input."""
    activation: Callable[[Tensor], Tensor] = getattr(functional, name)
    return {"tanh": Tensor.tanh_, "relu": Tensor.relu_}.get(name, activation)


class Dense(nn.Module):
    """Orthogonally initialized layers. With an `output_gain`, the last is an output and has no activation."""

    def __init__(self, sizes: Sequence[int], activation: str, output_gain: float | None = None) -> None:
        super().__init__()
        layers = [nn.Linear(inputs, outputs) for inputs, outputs in pairwise(sizes)]
        self.layers = nn.ModuleList(layers)
        self.size = sizes[-1]
        self._activation = activation_named(activation)
        self._plan = [(layer.weight, layer.bias, output_gain is None or layer is not layers[-1]) for layer in layers]
        for weight, bias, is_hidden in self._plan:
            nn.init.orthogonal_(weight, 2**0.5 if is_hidden or output_gain is None else output_gain)
            nn.init.zeros_(bias)

    def forward(self, features: Tensor) -> Tensor:
        for weight, bias, is_hidden in self._plan:  # at these sizes, calling a module costs as much as its maths
            features = functional.linear(features, weight, bias)
            if is_hidden:
                features = self._activation(features)
        return features


class RecurrentCore(nn.Module):
    """An LSTM or a GRU whose whole state is one flat row per sequence."""

    def __init__(self, inputs: int, settings: Recurrent) -> None:
        super().__init__()
        if settings.residual and inputs != settings.size:
            raise ConfigError(
                f"policy.model.recurrent.residual: the recurrent layers get {inputs} features and give "
                f"{settings.size}. Set recurrent.size to {inputs}."
            )
        self._is_residual = settings.residual
        self._is_lstm = settings.type == "lstm"
        self.cells = (nn.LSTM if self._is_lstm else nn.GRU)(inputs, settings.size, settings.layers)
        self._layout = (2 if self._is_lstm else 1, settings.layers, settings.size)
        self.memory_size = self._layout[0] * settings.layers * settings.size

    def forward(self, features: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Map features [T * B, inputs] and memory [B, memory size] to [T * B, size] and the memory after step T."""
        sequences = memory.shape[0]
        state = memory.reshape(sequences, *self._layout).permute(1, 2, 0, 3).contiguous()
        steps = features.reshape(-1, sequences, features.shape[1])
        outputs, after = self.cells(steps, state.unbind() if self._is_lstm else state[0])
        after = torch.stack(after) if self._is_lstm else after[None]
        outputs = outputs + steps if self._is_residual else outputs
        return outputs.flatten(0, 1), after.permute(2, 0, 1, 3).flatten(1)


class Torso(nn.Module):
    """From observations to features: the encoder, the dense layers, and the recurrent ones if any."""

    def __init__(
        self, spaces: Spaces, model: FeedForward, hidden: Sequence[int] | None = None, *, for_critic: bool = False
    ) -> None:
        """Build the layers. `hidden`, if given, replaces `model.hidden`.

        A critic's torso also sees `spaces.privileged`. If there is any, it has the built-in encoder, and no memory,
        which acting would have to keep up without those parts.
        """
        super().__init__()
        parts = spaces.observation
        if for_critic and spaces.privileged:
            parts, model = parts | spaces.privileged, model.model_copy(update={"encoder": None, "recurrent": None})
        self.encoder, features = build_encoder(parts, model.encoder)
        self.dense = Dense([features, *(model.hidden if hidden is None else hidden)], model.activation)
        recurrent = model.recurrent if isinstance(model, WithMemory) else None
        self.core = RecurrentCore(self.dense.size, recurrent) if recurrent else None
        self.size = recurrent.size if recurrent else self.dense.size
        self.memory_size = self.core.memory_size if self.core else 0

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        features, memory = self.dense.forward(self.encoder.forward(inputs.observation)), inputs.memory
        if self.memory_size:
            features, memory = self.core(features, memory)  # type: ignore[misc]
        return (features if inputs.keep is None else features[inputs.keep]), memory


class Perception(Torso):
    """A torso for a network whose dense layers come later, as those of a critic that also takes the action do.

    It has none of its own. Its features are the encoder's, and beside them the recurrent layers' if there are any.
    """

    def __init__(self, spaces: Spaces, model: FeedForward, *, for_critic: bool = False) -> None:
        super().__init__(spaces, model, hidden=[], for_critic=for_critic)
        self.size = self.dense.size + (self.size if self.core else 0)
        start = self.memory_size if for_critic else 0
        self._own_memory = slice(start, start + self.memory_size)
        """An env's memory is the actor's, then the critics', and then whatever else collect mode keeps."""

    def forward(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        features, memory = self.encoder.forward(inputs.observation), inputs.memory[:, self._own_memory]
        if self.core is not None:
            remembered, memory = self.core.forward(features, memory)
            features = torch.cat([features, remembered], 1)
        return (features if inputs.keep is None else features[inputs.keep]), memory


class ActorCritic(nn.Module):
    def __init__(self, spaces: Spaces, model: ActorCriticModel, initial_std: float = 1.0) -> None:
        super().__init__()
        self.actor_torso = Torso(spaces, model)
        self.critic_torso = None if model.share_encoder else Torso(spaces, model, model.critic_hidden, for_critic=True)
        self.distribution = DistributionHead(spaces.action, initial_std, model.squash_mean)
        sizes = [self.actor_torso.size, *model.head_hidden]
        self.actor_head = Dense([*sizes, self.distribution.inputs], model.activation, output_gain=0.01)
        head = model.head_hidden if model.critic_head_hidden is None else model.critic_head_hidden
        features = (self.critic_torso or self.actor_torso).size
        self.critic_head = Dense([features, *head, 1], model.activation, output_gain=1.0)
        self.feature_size = self.actor_torso.size
        self.memory_size = sum(torso.memory_size for torso in (self.actor_torso, self.critic_torso) if torso)

    def forward(self, inputs: Inputs) -> tuple[Distribution, Tensor, Tensor]:
        """Return the action distribution, the value [outputs] and the new memory."""
        if self.critic_torso is None:
            actor, memory = self.actor_torso.forward(inputs)
            critic = actor
        elif not self.critic_torso.memory_size:
            actor, memory = self.actor_torso.forward(inputs)
            critic, _ = self.critic_torso.forward(inputs)
        else:
            actor_memory, critic_memory = inputs.memory.chunk(2, dim=1)
            actor, actor_memory = self.actor_torso.forward(inputs._replace(memory=actor_memory))
            critic, critic_memory = self.critic_torso.forward(inputs._replace(memory=critic_memory))
            memory = torch.cat([actor_memory, critic_memory], 1)
        distribution = self.distribution.forward(self.actor_head.forward(actor), inputs.mask)
        return distribution, self.critic_head.forward(critic).squeeze(1), memory

    def act(self, inputs: Inputs) -> tuple[Distribution, Tensor]:
        """Return the distribution and the new memory. The critic runs only if it has a memory to keep up."""
        if self.memory_size > self.actor_torso.memory_size:
            distribution, _, memory = self.forward(inputs)
            return distribution, memory
        features, memory = self.actor_torso.forward(inputs)
        return self.distribution.forward(self.actor_head.forward(features), inputs.mask), memory

    @property
    def is_cloned(self) -> bool:
        """Whether the actor has been trained and the critic never, as after cloning. All biases start at zero."""
        actor, critic = (head.layers[-1].get_parameter("bias") for head in (self.actor_head, self.critic_head))
        return bool(actor.any() and not critic.any())

    def features(self, inputs: Inputs) -> Tensor:
        """Return the features [outputs, feature_size] that the actor's head reads."""
        return self.actor_torso.forward(inputs._replace(memory=inputs.memory[:, : self.actor_torso.memory_size]))[0]

    def parameter_groups(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Return the actor's parameters, with any shared ones, and then those that only the critic has."""
        named = list(self.named_parameters())
        critic = [parameter for name, parameter in named if name.startswith("critic_")]
        return [parameter for name, parameter in named if not name.startswith("critic_")], critic
