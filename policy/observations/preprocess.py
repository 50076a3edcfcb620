"""Preprocessors: what a policy does to one part of an observation before its networks see it.

A preprocessor keeps nothing on itself. Whatever it remembers it returns, and Muster holds that per env,
so it works alike on one env or on any subset of many.
"""

from abc import ABC, abstractmethod
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

from muster.core.config.section import Section
from muster.core.data.spaces import Space
from muster.core.system.errors import ConfigError


class Preprocessor(ABC):
    """Transforms one part of an observation. It is built as `cls(space, **options)` for each such part."""

    Options: ClassVar[type[Section] | None] = None
    """A settings class to check the options against, if any."""

    def __init__(self, space: Space) -> None:
        self.space = space
        """The space of the preprocessor's output."""

    @staticmethod
    def suits(space: Space) -> bool:
        """Return whether it applies to a part when the config names no `keys`."""
        return is_vector(space)

    def start(self, first: Tensor) -> Tensor:
        """Return the memory [envs, ...] with which to process an episode's first observation [envs, ...]."""
        return first.new_zeros(first.shape[0], 0)

    @abstractmethod
    def __call__(self, value: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """Return the output and the new memory. Neither argument may be changed in place."""


def is_vector(space: Space) -> bool:
    """Return whether the space is a Box and not an image. Images stay uint8 until the network."""
    return space.kind == "box" and not (space.dtype == "uint8" and space.picture_axis is not None)


class Delta(Preprocessor):
    """The change since the last step, which is zero at an episode's start."""

    class Options(Section):
        join: bool = False
        """Keep the observation, with its change after it on the last axis."""

    def __init__(self, space: Space, join: bool) -> None:
        low, high = (np.atleast_1d(bound) for bound in space.bounds)
        lows, highs = ([low, low - high], [high, high - low]) if join else ([low - high], [high - low])
        low, high = np.concatenate(lows, -1), np.concatenate(highs, -1)
        super().__init__(Space.box(low.shape, low, high, "f8" if space.dtype == "float64" else "f4"))
        self._join = join
        self._dtype = getattr(torch, self.space.dtype)

    def start(self, first: Tensor) -> Tensor:
        return first

    def __call__(self, value: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        now, before = (x.to(self._dtype).reshape(x.shape[0], *self.space.shape[:-1], -1) for x in (value, memory))
        return (torch.cat([now, now - before], -1) if self._join else now - before), value


class Stack(Preprocessor):
    """The last `size` observations on a new first axis, oldest first. The first one fills it at the start."""

    class Options(Section):
        size: Annotated[int, Field(ge=1, le=1024)] = 4

    def __init__(self, space: Space, size: int) -> None:
        super().__init__(Space.of(space.kind, (size, *space.shape), *space.bounds, space.dtype))
        self._size = size

    @staticmethod
    def suits(space: Space) -> bool:
        return True

    def start(self, first: Tensor) -> Tensor:
        return torch.stack([first] * self._size, 1)

    def __call__(self, value: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        stack = torch.cat([memory[:, 1:], value[:, None]], 1)
        return stack, stack


class Rescale(Preprocessor):
    """Maps the space's bounds to -1 and 1."""

    Options = Section

    def __init__(self, space: Space) -> None:
        super().__init__(Space.box(space.shape, -1, 1))
        low, high = space.bounds
        if not np.isfinite(high - low).all():
            raise ConfigError("it needs finite bounds, and the space has none. Use type='normalize'.")
        self._centre = torch.tensor((low + high) / 2)
        self._radius = torch.tensor(np.where(high > low, (high - low) / 2, 1.0))

    def __call__(self, value: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return ((value - self._centre) / self._radius).float(), memory


class Select(Preprocessor):
    """Some entries of the last axis. Without `indices`, the step keeps the parts in `keys` and drops the rest."""

    class Options(Section):
        indices: list[int] = Field(min_length=1)

    def __init__(self, space: Space, indices: list[int]) -> None:
        if not space.shape or not all(-space.shape[-1] <= index < space.shape[-1] for index in indices):
            raise ConfigError(f"indices {indices} do not fit the shape {space.shape}.")
        low, high = (bound[..., indices] for bound in space.bounds)
        super().__init__(Space.of(space.kind, low.shape, low, high, space.dtype))
        self._indices = torch.tensor(indices)

    @staticmethod
    def suits(space: Space) -> bool:
        return bool(space.shape)

    def __call__(self, value: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return value[..., self._indices], memory


BUILT_IN: dict[str, type[Preprocessor]] = {
    "delta": Delta,
    "stack": Stack,
    "rescale": Rescale,
    "select": Select,
}
