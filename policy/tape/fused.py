"""torch's private functions that do several operations in one call, each with a plain one to stand in."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from muster.policy.tape import warn_of_fallback

InPlace = Callable[..., None]

_EPSILON = 1e-5


def choose_adam() -> InPlace:
    return _choose("Fused Adam", _fused_adam, _plain_adam, lambda adam, x: adam(x, torch.tensor(3.0), 0.5, (0.8, 0.9)))


def choose_lerp() -> InPlace:
    return _choose("Fused lerp", _fused_lerp, _plain_lerp, lambda lerp, x: lerp(x[:2], x[2:], 0.25))


def _choose(name: str, fused: InPlace, plain: InPlace, trial: Callable[[InPlace, list[Tensor]], None]) -> InPlace:
    """Return the fused function, if it does to four small tensors what the plain one does."""
    found, expected = (torch.linspace(1, 2, 12).view(4, 3) for _ in range(2))
    trial(plain, list(expected))
    try:
        trial(fused, list(found))
        if not found.allclose(expected):
            raise ValueError("its result differs from plain torch's")
    except Exception as error:
        warn_of_fallback(name, error)
        return plain
    return fused


def _fused_adam(buffers: Sequence[Tensor], count: Tensor, rate: float, betas: Sequence[float]) -> None:
    weights, gradient, mean, square = buffers
    torch._fused_adam_(
        [weights], [gradient], [mean], [square], [], [count],
        lr=rate, beta1=betas[0], beta2=betas[1], eps=_EPSILON, weight_decay=0.0, amsgrad=False, maximize=False,
    )  # fmt: skip


def _plain_adam(buffers: Sequence[Tensor], count: Tensor, rate: float, betas: Sequence[float]) -> None:
    weights, gradient, mean, square = buffers
    weights -= rate * adam_direction(gradient, mean, square, count, betas)


def adam_direction(gradient: Tensor, mean: Tensor, square: Tensor, count: Tensor, betas: Sequence[float]) -> Tensor:
    """Move Adam's moments in place, and return its step for a learning rate of 1."""
    mean.lerp_(gradient, 1 - betas[0])
    square.lerp_(gradient * gradient, 1 - betas[1])
    # The compiler computes an exponential once, but a power anew for every weight.
    first, second = (1 / (1 - (count * math.log(max(beta, 1e-30))).exp()) for beta in betas)
    return first * mean / ((second * square).sqrt() + _EPSILON)


def _fused_lerp(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    torch._foreach_lerp_(tensors, ends, share)


def _plain_lerp(tensors: list[Tensor], ends: list[Tensor], share: float) -> None:
    for tensor, end in zip(tensors, ends, strict=True):
        tensor.lerp_(end, share)
