"""What PPO and IMPALA have in common: their shared state, their pacing, and how they act."""

from typing import Annotated

from pydantic import Field
from torch import Tensor

from muster.core.config.section import MAY_CHANGE, Count, Fraction, Positive, Section
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Pacing
from muster.policy.contract import ActMode, Decision, Shared
from muster.policy.networks.distributions import Categorical
from muster.policy.networks.layers import ActorCritic
from muster.policy.observations.normalizers import ReturnNormalizer
from muster.policy.settings import ActorCriticModel, TapedSettings
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs


class CollectSettings(Section):
    steps: Annotated[Count, MAY_CHANGE] = 2048
    """Env steps per learn task, over all collectors."""
    initial_std: Positive = 1.0
    """For Box actions, whose bounds are -1 and 1 here: the noise to start from. It is then learned."""


class ActorCriticSettings(TapedSettings):
    gamma: Fraction = 0.99
    max_lag: Annotated[int, Field(ge=0, le=16), MAY_CHANGE] = 1
    """0 collects and learns in turns. 1 collects the next batch while the last is learned from."""
    model: ActorCriticModel = ActorCriticModel()
    collect: CollectSettings = CollectSettings()


def lag_pacing(settings: ActorCriticSettings) -> Pacing:
    return Pacing(steps=settings.collect.steps, max_lag=settings.max_lag)


def shared_state(settings: ActorCriticSettings, spaces: Spaces) -> dict[str, Shared]:
    """The critic's output means nothing without its normalizer, so that goes wherever the network goes."""
    return {
        "network": Shared(ActorCritic(spaces, settings.model, settings.collect.initial_std)),
        "value_normalizer": Shared(ReturnNormalizer()),
    }


class Eval(ActMode[ActorCriticSettings]):
    def __init__(self, settings: ActorCriticSettings, spaces: Spaces, state: SharedState) -> None:
        super().__init__(settings, spaces, state)
        self.network: ActorCritic = state["network"]
        self.memory_size = self.network.memory_size

    def act(self, inputs: Inputs, command: Command) -> Decision:
        distribution, memory = self.network.act(inputs)
        return Decision(distribution.mode(), memory)

    def probabilities(self, inputs: Inputs) -> Tensor:
        distribution, _ = self.network.act(inputs)
        assert isinstance(distribution, Categorical)
        return distribution.log_probs.exp()

    def value(self, inputs: Inputs) -> Tensor:
        normalizer: ReturnNormalizer = self.state["value_normalizer"]
        return normalizer.restore(self.network.forward(inputs)[1])


class Collect(Eval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        distribution, memory = self.network.act(inputs)
        action = distribution.sample()
        return Decision(action, memory, record={"log_prob": distribution.log_prob(action)})
