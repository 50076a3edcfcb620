"""Turns one of torch's operations into steps of a tape: the same maths, into the same buffer, at less cost.

Small operations are done by NumPy, whose calls cost a fraction of torch's. All others stay with torch.
"""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from muster.policy.tape.calls import Call
from muster.policy.tape.numpy_kernels import KERNELS, Step, bind

_LARGE = 2**15
"""From this many elements, torch's kernels make up for their overhead, and share the work among their threads."""
_THIN = 8
"""Where a matrix product has no more rows or columns than this, torch takes up to four times as long as NumPy."""

_WRITING_FORMS = {"mm": "out", "addmm": "out", "tanh_backward": "grad_input", "threshold_backward": "grad_input"}
"""The operations that are often large, each with its overload that writes to a given tensor."""
_DRAWS = {"rand": "uniform_", "rand_like": "uniform_", "randn_like": "normal_"}
"""The random operations, each with the method that fills a given tensor with the same numbers."""
_FILLS = ("clone", "_to_copy", "scalar_tensor", "ones_like", "zeros", "zeros_like", "new_zeros")
"""The operations whose keyword arguments only describe the output."""
_ALONG_AXES = ("sum", "mean", "amin", "argmax", "gather", "scatter_add", "_log_softmax", "_log_softmax_backward_data")
_RESULT_TYPES = {torch.float32, torch.float64, torch.int64, torch.bool}
_TYPES = _RESULT_TYPES | {torch.float16, torch.uint8, torch.int8, torch.int16, torch.int32}

_CPU: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
_ONEDNN_FROM = 2**22 if _CPU.get("cpu_name", "").startswith("AMD") and _CPU["avx512_f"] else math.inf
"""Multiplications in a matrix product. On such a CPU, oneDNN does a large one twice as fast as torch's usual MKL."""
_LARGE_IN_TORCH = ("relu_", "tanh_") if _CPU.get("avx2") and not _CPU["avx512_f"] else ("relu_",)
"""NumPy's tanh has one thread, and beats torch's only with AVX-512."""


class NotTapeable(Exception):
    """Playing the operation back might not do what calling it does."""


def perform(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[Step]]:
    """Do the operation. Return its result, and the steps that do it again, checked against that result."""
    if _does_nothing(operation):
        return operation(*args, **kwargs), []
    copies = tree_map_only(Tensor, Tensor.clone, args)
    result = operation(*args, **kwargs)
    out, args, kwargs = tree_map_only(Tensor, Tensor.detach, (result, args, kwargs))
    if isinstance(out, Tensor):
        trial = copies[0] if operation.overloadpacket.__name__.endswith("_") else torch.zeros_like(out)
        if steps := _quick_steps(operation, trial, copies, kwargs):
            for step in steps:
                step()
            _compare(operation, trial, out, args)
    return result, steps_for(operation, args, kwargs, out)


def steps_for(operation: Any, args: Any, kwargs: dict[str, Any], out: Any) -> list[Step]:
    """Return the steps that do the operation into `out`. A view needs none."""
    if _does_nothing(operation):
        return []
    if draw := _DRAWS.get(operation.name().removeprefix("aten::")):
        return [getattr(out, draw)]
    if isinstance(out, Tensor) and (steps := _quick_steps(operation, out, args, kwargs)):
        return steps
    again = partial(operation, *args, **kwargs)
    return [partial(_redo, tree_leaves(out), again) if Call(operation, args, kwargs, out).new_tensors else again]


def _does_nothing(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    return bool(operation.is_view) or name in ("_unsafe_view", "empty", "empty_like", "new_empty")


def _quick_steps(operation: Any, out: Tensor, args: Any, kwargs: dict[str, Any]) -> list[Step]:
    """Return steps that write straight to `out`, if there are any for such arguments."""
    name, _, overload = operation.name().removeprefix("aten::").partition(".")
    is_large = any(isinstance(leaf, Tensor) and leaf.numel() >= _LARGE for leaf in (out, *args))
    if name in ("mm", "addmm") and min(out.shape) <= _THIN:
        is_large = False
    if not kwargs and suits_onednn(operation, args):
        bias = args[0] if name == "addmm" else None
        return [lambda: out.copy_(multiply_in_onednn(args[-2], args[-1], bias))]
    if name == "_to_copy" and torch.bfloat16 in (out.dtype, args[0].dtype):
        return [partial(out.copy_, args[0])]
    if is_large and (form := _WRITING_FORMS.get(name)):
        return [partial(getattr(operation.overloadpacket, form), *args, **kwargs | {form: out})]
    kernel = KERNELS.get(f"{name.removesuffix('_')}.{overload}".removesuffix("."))
    if kernel is None or (is_large and name in _LARGE_IN_TORCH) or not _suits_numpy(name, out, args):
        return []
    options = {key: value for key, value in kwargs.items() if key != "out" and name not in _FILLS}
    if not _accepts(kernel, out, args, options):
        return []
    array, *arrays = tree_map_only(Tensor, Tensor.numpy, (out, *args))
    return [bind(kernel, array, *arrays)] if isinstance(kernel, np.ufunc) else list(kernel(array, *arrays, **options))


def _accepts(kernel: Callable[..., object], out: Tensor, args: Any, options: dict[str, Any]) -> bool:
    if isinstance(kernel, np.ufunc):
        return len(args) == kernel.nin and not options
    try:
        inspect.signature(kernel).bind(out, *args, **options)
    except TypeError:
        return False
    return True


def _suits_numpy(name: str, out: Tensor, args: Any) -> bool:
    """Return whether NumPy treats these shapes, types and values as torch does."""
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    types = {tensor.dtype for tensor in tensors}
    if out.dtype not in _RESULT_TYPES or types - _TYPES or not all(tensor.numel() for tensor in tensors):
        return False
    if name.removesuffix("_") in _ALONG_AXES and len(args) > 1 and not all(tensor.ndim for tensor in tensors):
        return False
    if name == "addmm_" or (name == "softplus_backward" and args[2:] != (1, 20)):
        return False
    if "_backward" in name and any((tensor.shape, tensor.dtype) != (out.shape, out.dtype) for tensor in tensors):
        return False
    if "_backward" in name and not out.is_floating_point():
        return False
    if out.dtype == torch.bool and torch.uint8 in types and name not in _FILLS:  # torch wraps a negative number around
        return False
    if name == "sum" and types == {torch.bool}:  # a count, as of the ties in the gradient of a minimum
        return True
    return name in (*_FILLS, "argmax") or (len(types) == 1 if out.dtype == torch.bool else out.dtype in types)


def _compare(operation: Any, found: Tensor, expected: Tensor, args: Any) -> None:
    """Check a step's result against torch's. The tolerance is wide, since a sum's rounding grows with its terms."""
    size = math.prod(1 + float(leaf.double().norm()) for leaf in tree_leaves(args) if isinstance(leaf, Tensor))
    if math.isfinite(size) and not found.allclose(expected, rtol=1e-3, atol=1e-5 * size, equal_nan=True):
        raise NotTapeable(f"its {operation} differs from plain torch's")


def _redo(buffers: list[Tensor | None], operation: Callable[[], Any]) -> None:
    results = operation()
    for buffer, result in zip(buffers, [results] if isinstance(results, Tensor) else results, strict=True):
        if buffer is not None:  # a gradient that nothing needs
            buffer.copy_(result)


def suits_onednn(operation: Any, args: Any) -> bool:
    """Return whether the operation is a matrix product that oneDNN does faster than torch's usual library."""
    if operation not in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
        return False
    *bias, x, y = args
    is_large = x.numel() * y.shape[1] >= _ONEDNN_FROM
    return bool(is_large and x.dtype == torch.float32 and all(each.shape == y.shape[1:] for each in bias))


def multiply_in_onednn(x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise.default(x, y.T, bias, "none", [], "")
    return product
