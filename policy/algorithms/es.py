"""Evolution strategies (Salimans et al. 2017), keeping only the best directions as in Mania et al. 2018.

A batch is one generation. Episodes 2i and 2i + 1 share a seed, which gives their noise and, through a
hash, their env's seed. They add that noise to the weights with opposite signs. So only seeds and returns travel.
"""

import functools
from itertools import pairwise
from typing import Annotated

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from muster.core.config.combinations import Unfit
from muster.core.config.schedule import Schedule
from muster.core.config.section import MAY_CHANGE, NonNegative, Section
from muster.core.data.outcomes import Outcomes
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Pacing
from muster.policy.algorithms.commands import check_command
from muster.policy.contract import ActMode, Decision, LearnMode, Policy, Shared
from muster.policy.learning.maths import centred_ranks
from muster.policy.learning.optimizer import Optimizer, OptimizerKind
from muster.policy.networks.distributions import DistributionHead
from muster.policy.networks.encoders import build_encoder
from muster.policy.networks.layers import activation_named
from muster.policy.settings import Activation, PolicySettings, Width
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs


class ModelSettings(Section):
    hidden: list[Width] = Field(default=[])
    """The dense layers. With none, the policy is linear."""
    activation: Activation = "tanh"


class CollectSettings(Section):
    population: Annotated[int, Field(ge=2, le=100_000, multiple_of=2), MAY_CHANGE] = 32
    """Episodes in a generation, in mirrored pairs."""
    sigma: Schedule = Schedule.constant(0.1)
    """The deviation of the noise on the weights."""
    max_episode_steps: Schedule | None = None
    """The most steps in a training episode. Evaluation plays episodes whole."""

    @field_validator("sigma")
    @classmethod
    def _check_sigma(cls, sigma: Schedule) -> Schedule:
        if sigma.start == sigma.end == 0:
            raise ValueError("must be above 0: without noise, all members are equal and nothing is learned.")
        return sigma

    @field_validator("max_episode_steps")
    @classmethod
    def _check_length(cls, steps: Schedule | None) -> Schedule | None:
        if steps is not None and steps.end < 1:  # it may grow from 0
            raise ValueError(f"must end at 1 or more, not at {steps.end:g}. None leaves episodes whole.")
        return steps


class LearnSettings(Section):
    learning_rate: Schedule = Schedule.constant(0.2)
    optimizer: OptimizerKind = "sgd"
    elite_share: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 0.5
    """The share of the pairs that are learned from: those with the best member."""
    weight_decay: Annotated[NonNegative, MAY_CHANGE] = 0.0
    """The multiple of the weights that is added to the gradient."""


class Settings(PolicySettings):
    model: ModelSettings = ModelSettings()
    collect: CollectSettings = CollectSettings()
    learn: LearnSettings = LearnSettings()


class Network(nn.Module):
    """Dense layers in one vector, so that each row of a batch can have weights of its own."""

    def __init__(self, spaces: Spaces, model: ModelSettings) -> None:
        super().__init__()
        self.encoder, features = build_encoder(spaces.observation, None)
        Unfit.ES_SPACES.refuse_if(
            list(self.encoder.parameters()) or spaces.action.parts, f"The actions here are {spaces.action}."
        )
        self.head = None if spaces.action.kind == "box" else DistributionHead(spaces.action, 1.0)
        self._activation = activation_named(model.activation)
        self._shapes = list(pairwise([features, *model.hidden, self.head.inputs if self.head else spaces.action.size]))
        layers = [torch.randn(inputs + 1, outputs) / inputs**0.5 for inputs, outputs in self._shapes]
        for layer in layers:
            layer[-1] = 0  # its bias
        layers[-1].zero_()
        self.weights = nn.Parameter(torch.cat([layer.flatten() for layer in layers]))

    def forward(self, inputs: Inputs, weights: Tensor) -> Tensor:
        """Return the actions, given [rows, weights]."""
        features = self.encoder.forward(inputs.observation).unsqueeze(1)
        for index, layer in enumerate(weights.split([(ins + 1) * outs for ins, outs in self._shapes], dim=1)):
            layer = layer.unflatten(1, (-1, self._shapes[index][1]))
            features = torch.baddbmm(layer[:, -1:], self._activation(features) if index else features, layer[:, :-1])
        outputs: Tensor = features.squeeze(1)
        return outputs.tanh() if self.head is None else self.head.forward(outputs, inputs.mask).mode()


@functools.lru_cache(maxsize=256)
def noise(seed: int, size: int) -> Tensor:
    """Return a seed's noise, from NumPy's legacy generator, which is the same on every machine and release."""
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(size).astype(np.float32))


def estimate_gradient(returns: Tensor, noises: Tensor, elite_share: float) -> Tensor:
    """Return the direction of higher returns, from [pairs, 2] returns (plus, minus) and [pairs, weights] noises."""
    best = returns.amax(1)
    elite = best >= best.topk(max(1, round(elite_share * len(best)))).values[-1]  # a tie keeps all that are in it
    ranks = centred_ranks(returns[elite])
    return ((ranks[:, 0] - ranks[:, 1]).float().unsqueeze(1) * noises[elite]).mean(0)


class Eval(ActMode[Settings]):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        network = self.state["network"]
        return Decision(network.forward(inputs, network.weights.expand(inputs.memory.shape[0], -1)))


class Collect(ActMode[Settings]):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        assert inputs.episode is not None
        network = self.state["network"]
        noises = torch.stack([noise(seed, len(network.weights)) for seed in inputs.episode[:, 1].tolist()])
        signs = 1 - 2 * (inputs.episode[:, :1] % 2)
        weights = network.weights + (command["sigma"] * signs * noises).to(self.state.device)
        return Decision(network.forward(inputs, weights))


class Learn(LearnMode[Settings]):
    def __init__(self, settings: Settings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.optimizer = Optimizer(state["network"].parameters(), kind=settings.learn.optimizer)

    def learn(self, batch: Outcomes, command: Command) -> dict[str, float]:
        check_command(self, command, also_reads=("weight_decay",))
        settings, weights = self.settings.learn, self.state["network"].weights
        plus = np.flatnonzero((batch.number[:-1] % 2 == 0) & (np.diff(batch.number) == 1))  # pairs that came whole
        if not len(plus):
            return {}
        returns = torch.from_numpy(np.stack([batch.total_reward[plus], batch.total_reward[plus + 1]], 1))
        noises = torch.stack([noise(seed, len(weights)) for seed in batch.seed[plus].tolist()])
        gradient = estimate_gradient(returns, noises, settings.elite_share).to(weights.device)
        loss = -weights.dot(gradient) + command.get("weight_decay", settings.weight_decay) / 2 * weights.square().sum()
        self.optimizer.step(loss, command["learning_rate"])
        return {"best_member_return": float(returns.max()), "weight_norm": float(weights.detach().norm())}


def pacing(settings: Settings) -> Pacing:
    return Pacing(episodes=settings.collect.population, episodes_per_seed=2)


ES = Policy(
    settings=Settings,
    state=lambda settings, spaces: {"network": Shared(Network(spaces, settings.model))},
    pacing=pacing,
    learn=Learn,
    collect=Collect,
    eval=Eval,
    is_stochastic=False,
)
