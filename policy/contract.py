"""The mode contract: what a policy declares, and what each of its modes must do.

The modes are separate objects in separate processes. All that they have in common is the shared state,
which learn mode writes and every snapshot carries whole.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from torch import Tensor

from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.protocol.pacing import Counters, Pacing
from muster.core.system.errors import MusterError
from muster.policy.settings import PolicySettings, scheduled_rates
from muster.policy.state import Shared, SharedState
from muster.policy.tensors import Inputs

__all__ = ["ActMode", "Decision", "LearnMode", "Mode", "Policy", "Shared"]

S = TypeVar("S", bound=PolicySettings)


class Mode(Generic[S]):
    def __init__(self, settings: S, spaces: Spaces, state: SharedState) -> None:
        """Build the mode. `spaces` are those after preprocessing, and `state[name]` is a component declared for it."""
        self.settings, self.spaces, self.state = settings, spaces, state


class Decision(NamedTuple):
    action: Tensor
    """[envs, ...]. Discrete actions count from 0, and -1 to 1 spans a bounded Box."""
    memory: Tensor | None = None
    """[envs, memory_size], given back with each env's next observation. Zeros start an episode."""
    record: Mapping[str, Tensor] = {}
    """Extra columns to store, each [envs, ...]. Learn mode finds them in `batch.record`."""


class ActMode(Mode[S], ABC):
    """Collect mode or eval mode. It runs without gradients, on whichever envs are ready."""

    memory_size = 0

    @abstractmethod
    def act(self, inputs: Inputs, command: Command) -> Decision:
        """Choose actions. Eval mode is frozen, so its `command` is empty."""

    def probabilities(self, inputs: Inputs) -> Tensor:
        """Return a Discrete space's probabilities [envs, actions]. Optional: only a loaded agent asks for them."""
        raise MusterError(f"This policy's eval mode, {type(self).__name__}, has no `probabilities` method.")

    def value(self, inputs: Inputs) -> Tensor:
        """Return the value [envs], in the rewards that learn mode sees. Optional. It may read all shared state."""
        raise MusterError(f"This policy has no critic: its eval mode, {type(self).__name__}, has no `value` method.")


class LearnMode(Mode[S], ABC):
    """Updates the shared state. Its attributes are checkpointed, or refused by name if they cannot be."""

    @abstractmethod
    def learn(self, batch: Any, command: Command) -> Mapping[str, Tensor | float]:
        """Update the shared state, and return metrics. The global RNGs are seeded for the task.

        `batch` is a `Batch` of new steps, the `Outcomes` of a policy that is paced by episodes, or None if the updates
        are to be taken on the data that learn mode has already.
        """


@dataclass(frozen=True)
class Policy(Generic[S]):
    settings: type[S]
    state: Callable[[S, Spaces], dict[str, Shared]]
    """Builds the shared state, or raises `ConfigError` if the policy does not fit the spaces."""
    pacing: Callable[[S], Pacing]
    learn: type[LearnMode[S]]
    collect: type[ActMode[Any]]
    eval: type[ActMode[Any]]
    command: Callable[[S, Counters], Command] = scheduled_rates
    """Command mode: the values sent with each task. By default, every `Schedule` in the settings."""
    is_stochastic: bool = True
    """Whether collect mode samples from the policy itself, and so can serve for `policy.eval.sample`."""
