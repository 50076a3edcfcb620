"""A copy of a network that follows it slowly, to compute targets with."""

import copy
from typing import Generic, TypeVar

import torch
from torch import nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

M = TypeVar("M", bound=nn.Module)


class Target(nn.Module, Generic[M]):
    def __init__(self, source: M, rate: float) -> None:
        """Each `follow` moves it this share of the way to the source. At 1 it becomes a copy."""
        super().__init__()
        self.network = copy.deepcopy(source).requires_grad_(False).eval()
        self._average = get_ema_multi_avg_fn(decay=1 - rate)
        self._parameters_of_both = (list(self.network.parameters()), list(source.parameters()))
        self._buffer_pairs = list(zip(self.network.buffers(), source.buffers(), strict=True))

    @torch.no_grad()
    def follow(self) -> None:
        self._average(*self._parameters_of_both, None)
        for own, source in self._buffer_pairs:
            own.copy_(source)
