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
from muster.policy.tape import tapeable
from muster.policy.tensors import Inputs


class CollectSettings(Section):
    steps: Annotated[Count, MAY_CHANGE] = 2048
    """Env steps per learn task, over all collectors."""
    initial_std: Positive = 1.0
    """The initial deviation of the noise on Box actions, whose bounds are -1 and 1 here. It is then learned."""


class ActorCriticSettings(TapedSettings):
    gamma: Fraction = 0.99
    max_lag: Annotated[int, Field(ge=0, le=16), MAY_CHANGE] = 1
    """Versions that collectors may be behind. 0 collects and learns in turns, and 1 does both at once."""
    model: ActorCriticModel = ActorCriticModel()
    collect: CollectSettings = CollectSettings()


def lag_pacing(settings: ActorCriticSettings) -> Pacing:
    return Pacing(steps=settings.collect.steps, max_lag=settings.max_lag)


@tapeable
def shared_state(settings: ActorCriticSettings, spaces: Spaces) -> dict[str, Shared]:
    """Return the network and its value normalizer, without which the critic's output means nothing."""
    return {
        "network": Shared(ActorCritic(spaces, settings.model, settings.collect.initial_std)),
        "value_normalizer": Shared(ReturnNormalizer()),
    }


@tapeable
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


@tapeable
class Collect(Eval):
    def act(self, inputs: Inputs, command: Command) -> Decision:
        distribution, memory = self.network.act(inputs)
        action = distribution.sample()
        return Decision(action, memory, record={"log_prob": distribution.log_prob(action)})
