"""Encoders turn the parts of an observation into one feature vector."""

import copy
import inspect
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from muster.core.config.code import resolve
from muster.core.data.spaces import PLAIN, Space
from muster.core.system.errors import ConfigError
from muster.policy.inspection.training_mode import modes_kept
from muster.policy.tensors import Tensors


def build_encoder(parts: dict[str, Space], custom: Any) -> tuple[nn.Module, int]:
    """Build the encoder. Return it, and how many features it gives."""
    encoder = _PartsEncoder(parts) if custom is None else _CustomEncoder(parts, custom)
    features = encoder.probe()
    if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != 2:
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        raise ConfigError(f"policy.model.encoder must return [rows, features], but gave {found} for 2 rows.")
    return encoder, features.shape[1]


def example_of(space: Space, rows: int) -> Any:
    """Return rows of a value that lies in the space."""
    value = np.ones(space.shape) if space.kind == "binary" else np.clip(0, *space.bounds)
    return np.stack([np.asarray(value, space.dtype)] * rows)


class Encoder(nn.Module):
    def __init__(self, parts: dict[str, Space]) -> None:
        super().__init__()
        self._spaces = parts

    @torch.no_grad()
    def probe(self) -> Any:
        """Return the features of two made-up rows, as a collector would compute them."""
        example = {name: torch.as_tensor(example_of(space, 2)) for name, space in self._spaces.items()}
        with modes_kept(list(self.modules())):
            return self.eval()(example)


class _PartsEncoder(Encoder):
    def __init__(self, parts: dict[str, Space]) -> None:
        super().__init__(parts)
        self.parts = nn.ModuleList(map(_encoder_for, parts.values()))
        self._by_name = list(zip(parts, self.parts, strict=True))

    def forward(self, observation: Tensors) -> Tensor:
        features = [encoder.forward(observation[name]) for name, encoder in self._by_name]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def _encoder_for(space: Space) -> nn.Module:
    if space.kind == "discrete":
        return _OneHot(space)
    return _Flat() if space.picture_axis is None else _Convolutions(space, space.picture_axis)


class _Flat(nn.Module):
    def forward(self, value: Tensor) -> Tensor:
        return (value if value.ndim == 2 else value.reshape(value.shape[0], -1)).float()


class _OneHot(nn.Module):
    offsets: Tensor

    def __init__(self, space: Space) -> None:
        super().__init__()
        self._size = sum(space.choices)
        offsets = np.cumsum(space.choices) - space.choices - space.bounds[0].ravel()
        self.register_buffer("offsets", torch.tensor(offsets, dtype=torch.int64), persistent=False)

    def forward(self, value: Tensor) -> Tensor:
        hot = value.reshape(value.shape[0], -1) + self.offsets
        return torch.zeros(value.shape[0], self._size, device=value.device).scatter_(1, hot, 1.0)


class _Convolutions(nn.Module):
    """The network of Mnih et al. 2015, or a smaller one for pictures under 36 pixels."""

    def __init__(self, space: Space, axis: int) -> None:
        super().__init__()
        self._axes = (axis + 1, axis + 2)
        self._picture = space.shape[axis : axis + 2]
        channels = space.size // (self._picture[0] * self._picture[1])
        is_large = min(self._picture) >= 36
        self.layers = nn.Sequential()
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)] if is_large else [(16, 4, 2), (32, 3, 2)]:
            self.layers.extend([nn.Conv2d(channels, width, kernel, stride), nn.ReLU(inplace=True)])
            nn.init.orthogonal_(self.layers[-2].get_parameter("weight"), 2**0.5)
            nn.init.zeros_(self.layers[-2].get_parameter("bias"))
            channels = width

    def forward(self, value: Tensor) -> Tensor:
        picture = value.movedim(self._axes, (-2, -1)).reshape(value.shape[0], -1, *self._picture)
        if torch.is_grad_enabled():  # the backward pass is then far quicker
            picture = picture.contiguous(memory_format=torch.channels_last)
        features: Tensor = self.layers(picture.float().div_(255) if picture.dtype == torch.uint8 else picture.float())
        return features.flatten(1)


class _CustomEncoder(Encoder):
    """The user's module. It gets a tensor for a plain observation, and a dict of them for any other."""

    def __init__(self, parts: dict[str, Space], custom: Any) -> None:
        super().__init__(parts)
        custom = resolve(custom, "policy.model.encoder")
        if isinstance(custom, nn.Module):
            self.module = copy.deepcopy(custom)
        elif callable(custom):
            spaces = {name: to_gymnasium(space) for name, space in parts.items()}
            space = spaces[PLAIN] if list(parts) == [PLAIN] else gymnasium.spaces.Dict(spaces)
            self.module = custom(space) if _needs_argument(custom) else custom()
        if not isinstance(getattr(self, "module", None), nn.Module):
            raise ConfigError(f"policy.model.encoder: {custom!r} does not give a torch.nn.Module.")

    def forward(self, observation: Tensors) -> Any:
        own = ((name, observation[name]) for name in self._spaces)
        parts = {name: part.float() if part.is_floating_point() else part for name, part in own}
        return self.module(parts[PLAIN] if list(parts) == [PLAIN] else parts)


def _needs_argument(build: Any) -> bool:
    try:
        inspect.signature(build).bind()
    except TypeError:
        return True
    return False


def to_gymnasium(space: Space) -> Any:
    low, high = (np.resize(side, space.shape).astype(space.dtype) for side in (space.low, space.high))
    if space.kind == "box":
        return gymnasium.spaces.Box(low, high, space.shape, np.dtype(space.dtype).type)
    if space.kind == "binary":
        return gymnasium.spaces.MultiBinary(space.size if len(space.shape) == 1 else space.shape)
    if space.shape:
        return gymnasium.spaces.MultiDiscrete(high - low + 1, start=low)
    return gymnasium.spaces.Discrete(space.choices[0], start=int(low))
