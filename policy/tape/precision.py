"""Runs a function's large matrix products in bfloat16. Weights, activations, losses and the optimizer stay float32."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

P = ParamSpec("P")
R = TypeVar("R")

WIDE = 128
"""The fewest inputs and outputs of a layer that gains. Narrow outputs, such as a value, thus keep all their bits."""


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the device has instructions for bfloat16. Without them it is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return device.type == "cpu" and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def in_bfloat16(function: Callable[P, R]) -> Callable[P, R]:
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        with _Products():
            return function(*args, **kwargs)

    return call


class _Products(TorchFunctionMode):
    """Rounds the operands of each convolution and wide dense layer. Autograd then does the same for their gradients."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_wide = function is functional.linear and not kwargs and min(args[1].shape) >= WIDE
        if (is_wide or function is functional.conv2d) and not kwargs and args[0].dtype == torch.float32:
            return function(*[each.bfloat16() if isinstance(each, Tensor) else each for each in args]).float()
        return function(*args, **(kwargs or {}))
