"""A copy of a network that follows it slowly, to compute targets with."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn

from muster.policy.tape.fused import choose_lerp

M = TypeVar("M", bound=nn.Module)


class Target(nn.Module, Generic[M]):
    def __init__(self, source: M, rate: float) -> None:
        """Copy the source. Each `follow` moves the copy the share `rate` of the way to it."""
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._rate, self._lerp = rate, choose_lerp()
        self._parameters_of_both = (tuple(self.network.parameters()), tuple(source.parameters()))
        self._buffer_places = [  # by name, since a module may replace a buffer in place of changing it
            (own, original, name)
            for own, original in zip(self.network.modules(), source.modules(), strict=True)
            for name, _ in original.named_buffers(recurse=False)
        ]

    @torch.no_grad()
    def follow(self) -> None:
        self._lerp(*self._parameters_of_both, self._rate)
        for own, original, name in self._buffer_places:
            getattr(own, name).copy_(getattr(original, name))
