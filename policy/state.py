"""Shared state: named components, each declared with the modes that read it."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from muster.core.archive import Arrays
from muster.core.errors import ConfigError, MusterError
from muster.core.spaces import MASK
from muster.policy.tensors import Inputs, Tensors, to_arrays, to_tensors
from muster.policy.training import prepare_for_learning

ModeName = Literal["learn", "collect", "eval"]

OBSERVATION_NORMALIZER = "observation_normalizer"


@dataclass(frozen=True)
class Shared:
    module: nn.Module
    """Its parameters and buffers travel. Its other attributes do not."""
    read_by: Collection[ModeName] = ("collect", "eval")
    """The modes that may read it, besides learn mode."""


class SharedState:
    """One mode's copy of the shared state. A component that is not declared for the mode is not in it."""

    def __init__(self, declared: dict[str, Shared], mode: ModeName, device: torch.device) -> None:
        self.device = device
        self._mode = mode
        self._declared = list(declared)
        self._modules = {
            name: shared.module.to(device)
            for name, shared in declared.items()
            if mode == "learn" or mode in shared.read_by
        }
        self.differs_in_training = False
        """Whether a pass with gradients may compute something else than a collector does, as with dropout."""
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

    def holds(self, module: object) -> bool:
        return any(module is held for held in self._modules.values())

    def inputs(self, stored: Tensors, memory: torch.Tensor) -> Inputs:
        """Stored observations as a network takes them: the mask apart, and normalized if the config asks."""
        observation = {name: part for name, part in stored.items() if name != MASK}
        if self.observation_normalizer is not None:
            observation = self.observation_normalizer(observation)
        return Inputs(observation, memory, stored.get(MASK))

    def dump(self) -> dict[str, Arrays]:
        return {name: to_arrays(module.state_dict()) for name, module in self._modules.items()}

    def load(self, components: dict[str, Arrays]) -> None:
        for name, module in self._modules.items():
            try:
                module.load_state_dict(to_tensors(components[name]))
            except KeyError:
                raise MusterError(f"The stored policy has no {name!r}, only {', '.join(components)}.") from None
            except RuntimeError as error:
                raise MusterError(f"The stored {name!r} does not fit this config's. {error}") from None
