"""How several learners share a minibatch. With one learner, nothing here changes anything.

Every rank draws the same minibatch and takes its own part. Their gradients are added up, each weighted by
its share of the steps, so every rank makes the update that one learner would have made.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, distributed

from muster.core.data.archive import Array


class _Part(NamedTuple):
    """This rank's steps, among all those of the latest minibatch."""

    steps: slice
    total: int


_part: _Part | None = None
"""This rank's part of the latest minibatch, or None while every rank has all of it."""


def count() -> int:
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def own_part(sizes: Array) -> slice:
    """Split a minibatch whose items have these many steps each. All ranks take all, if there are too few."""
    global _part
    _part, ranks = None, count()
    if ranks == 1 or np.count_nonzero(sizes) < ranks:
        return slice(None)
    cuts = [0, *(int(items[0]) for items in np.array_split(np.flatnonzero(sizes), ranks)[1:]), len(sizes)]
    start, stop = cuts[distributed.get_rank() :][:2]
    _part = _Part(slice(int(sizes[:start].sum()), int(sizes[:stop].sum())), int(sizes.sum()))
    return slice(start, stop)


def joined(own: Tensor) -> Tensor:
    """Gather a tensor of [this rank's steps] into one of [the minibatch's steps]."""
    if (part := _own()) is None:
        return own
    whole = own.new_zeros(part.total)
    whole[part.steps] = own.detach()
    distributed.all_reduce(whole)
    return whole


def noise_like(own: Tensor) -> Tensor:
    """Return standard normal noise for [this rank's steps, ...]: its rows of what one learner would draw."""
    if (part := _own()) is None:
        return torch.randn_like(own)
    return own.new_empty(part.total, *own.shape[1:]).normal_()[part.steps]


def average(gradient: Tensor) -> None:
    """Turn the gradient of a mean over this rank's steps into that of the mean over all, in place."""
    gradient *= 1 / count() if _own() is None else own_share()
    distributed.all_reduce(gradient)


def own_share() -> float:
    """Return the share of the latest minibatch's steps that this rank has."""
    part = _own()
    return 1.0 if part is None else (part.steps.stop - part.steps.start) / part.total


def _own() -> _Part | None:
    return _part if count() > 1 else None
