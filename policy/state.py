"""Shared state: named components, each declared with the modes that read it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from muster.core.data.archive import Arrays
from muster.core.data.spaces import MASK
from muster.core.system.errors import ConfigError, MusterError
from muster.policy.context import Context
from muster.policy.inspection.training_mode import prepare_for_learning
from muster.policy.inspection.unsaved import check_unchanged, compare_sketches
from muster.policy.tensors import Inputs, Tensors, to_arrays, to_tensors

ModeName = Literal["learn", "collect", "eval"]

OBSERVATION_NORMALIZER = "observation_normalizer"
_SKETCHES = "$unsaved"


@dataclass(frozen=True)
class Shared:
    module: nn.Module
    """The component. Its parameters and buffers travel, and every process must build its other attributes alike."""
    read_by: Collection[ModeName] = ("collect", "eval")
    """The modes that may read it, besides learn mode."""


class SharedState:
    """One mode's copy of the shared state. A component that is not declared for the mode is not in it."""

    def __init__(
        self, declared: dict[str, Shared], mode: ModeName, device: torch.device, sketches: Arrays | None = None
    ) -> None:
        self.device = device
        self.sketches = sketches or {}
        """Summaries of the arrays and floats in a user's code that do not travel, and so must be equal everywhere."""
        self.context = Context()
        """What learn mode can ask of its run."""
        self.code: list[Any] = []
        """The functions and classes that made the modules and make the optimizers. A tape runs their code too."""
        self.has_taped_function = False
        """Whether the mode has called `taped`, through which `policy.compile` and `policy.precision` work."""
        self.pooled_parts: tuple[str, ...] = ()
        """Observation parts that are normalized alike, each by the statistics of them all."""
        self._mode = mode
        self._declared = list(declared)
        self.unread_in_collecting = [name for name, shared in declared.items() if "collect" not in shared.read_by]
        self._modules = {
            name: shared.module.to(device)
            for name, shared in declared.items()
            if mode == "learn" or mode in shared.read_by
        }
        self.differs_in_training = False
        """Whether a pass with gradients computes something else than a collector does, as with dropout."""
        for module in self._modules.values():
            if mode == "learn":
                self.differs_in_training |= prepare_for_learning(module)
            else:
                module.eval()
        self.observation_normalizer: Any = self._modules.get(OBSERVATION_NORMALIZER)

    def __getitem__(self, name: str) -> Any:
        if name in self._modules:
            return self._modules[name]
        if name in self._declared:
            raise ConfigError(
                f"policy: {self._mode} mode reads {name!r}, which is not declared for it. Declare it as "
                f"Shared(..., read_by=[{self._mode!r}]), so that it arrives with every snapshot."
            )
        raise ConfigError(
            f"policy: {self._mode} mode reads {name!r}, which is not in the shared state "
            f"({', '.join(self._declared)}). Return it from the policy's `state` function, as "
            f"Shared(..., read_by=[{self._mode!r}]). A private copy would never be updated."
        )

    def members(self) -> dict[str, Any]:
        """Return all that is not learn mode's private state, by path: the context, modules, parameters and buffers."""
        return {"state.context": self.context} | {
            f"state[{name!r}].{path}": member
            for name, module in self._modules.items()
            for path, member in (*module.named_modules(), *module.named_parameters(), *module.named_buffers())
        }

    def check_unchanged(self) -> None:
        """Raise if learning has changed a value that does not travel."""
        if self.sketches:
            check_unchanged(self._modules, self.sketches)

    def inputs(self, stored: Tensors, memory: torch.Tensor) -> Inputs:
        """Return stored observations as a network takes them: the mask apart, and normalized if the config asks."""
        observation = {name: part for name, part in stored.items() if name != MASK}
        if self.observation_normalizer is not None:
            observation = self.observation_normalizer(observation)
        return Inputs(observation, memory, stored.get(MASK))

    def update_statistics(self, stored: Tensors) -> None:
        """Merge these observations into the normalizer, if there is one."""
        if self.pooled_parts:
            stored = stored | dict.fromkeys(self.pooled_parts, torch.cat([stored[name] for name in self.pooled_parts]))
        if self.observation_normalizer is not None:
            self.observation_normalizer.update(stored)

    def dump(self) -> dict[str, Arrays]:
        components = {name: to_arrays(module.state_dict()) for name, module in self._modules.items()}
        return components | ({_SKETCHES: self.sketches} if self.sketches else {})

    def load(self, components: dict[str, Arrays]) -> None:
        compare_sketches(self.sketches, components.get(_SKETCHES, {}))
        for name, module in self._modules.items():
            try:
                module.load_state_dict(to_tensors(components[name]))
            except KeyError:
                raise MusterError(f"The stored policy has no {name!r}, only {', '.join(components)}.") from None
            except RuntimeError as error:
                raise MusterError(f"The stored {name!r} does not fit this config's. {error}") from None
