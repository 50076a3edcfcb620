"""Turns one of torch's operations into a step of a tape: the same maths, into the same buffer, at less cost.

Small operations are done by NumPy, whose calls cost a fraction of torch's. All others stay with torch.
"""

import inspect
import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from muster.core.data.archive import Array
from muster.policy.tape.calls import Call

Step = Callable[[], object]

_LARGE = 8192
"""From this many elements, torch's kernels make up for their overhead, and can use more threads."""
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


def perform(operation: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Step | None]:
    """Do the operation. Return its result, and the step that does it again, checked against that result."""
    if _does_nothing(operation):
        return operation(*args, **kwargs), None
    copies = tree_map_only(Tensor, Tensor.clone, args)
    result = operation(*args, **kwargs)
    out, args, kwargs = tree_map_only(Tensor, Tensor.detach, (result, args, kwargs))
    if isinstance(out, Tensor):
        trial = copies[0] if operation.overloadpacket.__name__.endswith("_") else torch.zeros_like(out)
        if check := _quick_step(operation, trial, copies, kwargs):
            check()
            _compare(operation, trial, out, args)
    return result, step_for(operation, args, kwargs, out)


def step_for(operation: Any, args: Any, kwargs: dict[str, Any], out: Any) -> Step | None:
    """Return the step that does the operation into `out`, unless there is nothing to redo."""
    if _does_nothing(operation):
        return None
    if draw := _DRAWS.get(operation.name().removeprefix("aten::")):
        return partial(getattr(out, draw))
    if isinstance(out, Tensor) and (step := _quick_step(operation, out, args, kwargs)):
        return step
    again = partial(operation, *args, **kwargs)
    return partial(_redo, tree_leaves(out), again) if Call(operation, args, kwargs, out).new_tensors else again


def _does_nothing(operation: Any) -> bool:
    name = operation.overloadpacket.__name__
    return bool(operation.is_view) or name in ("_unsafe_view", "empty", "empty_like", "new_empty")


def _quick_step(operation: Any, out: Tensor, args: Any, kwargs: dict[str, Any]) -> Step | None:
    """Return a step that writes straight to `out`, if there is one for such arguments."""
    name, _, overload = operation.name().removeprefix("aten::").partition(".")
    is_large = any(isinstance(leaf, Tensor) and leaf.numel() >= _LARGE for leaf in (out, *args))
    if name in ("mm", "addmm") and min(out.shape) <= _THIN:
        is_large = False
    if not kwargs and suits_onednn(operation, args):
        bias = args[0] if name == "addmm" else None
        return lambda: out.copy_(multiply_in_onednn(args[-2], args[-1], bias))
    if name == "_to_copy" and torch.bfloat16 in (out.dtype, args[0].dtype):
        return partial(out.copy_, args[0])
    if is_large and (form := _WRITING_FORMS.get(name)):
        return partial(getattr(operation.overloadpacket, form), *args, **kwargs | {form: out})
    kernel = _KERNELS.get(f"{name.removesuffix('_')}.{overload}".removesuffix("."))
    if kernel is None or (is_large and name in _LARGE_IN_TORCH) or not _suits_numpy(name, out, args):
        return None
    options = {key: value for key, value in kwargs.items() if key != "out" and name not in _FILLS}
    if not _accepts(kernel, out, args, options):
        return None
    array, *arrays = tree_map_only(Tensor, Tensor.numpy, (out, *args))
    if not isinstance(kernel, np.ufunc):
        return partial(kernel, array, *arrays, **options)
    if array.dtype.kind == "f":  # or a Python number would be converted anew at each call
        arrays = [each if isinstance(each, np.ndarray) else np.array(each, array.dtype) for each in arrays]
    return partial(kernel, *arrays, out=array)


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


# A kernel is a ufunc, or takes its output and then the arguments of torch's operation.


def _copy(out: Array, source: Any) -> None:
    out[...] = source


def _sum(out: Array, x: Array, axes: Any = (), keep: bool = False) -> None:
    """Sum along axes. A matrix is multiplied by ones, which NumPy does faster than it reduces one side."""
    if x.ndim == 2 and axes and len(axes) == 1 and x.dtype == np.float32:
        np.matmul(x if axes[0] % 2 else x.T, _ones(x.shape[axes[0]]), out=out.reshape(-1))
    else:
        np.add.reduce(x, tuple(axes) if axes else None, out=out, keepdims=keep)


def _mean(out: Array, x: Array, axes: Any = (), keep: bool = False) -> None:
    _sum(out, x, axes, keep)
    out *= out.size / x.size


def _clamp(out: Array, x: Array, low: Any = None, high: Any = None) -> None:
    if low is not None:
        x = np.maximum(x, low, out=out)
    if high is not None:
        np.minimum(x, high, out=out)


def _log_softmax(out: Array, x: Array, axis: int, _: bool) -> None:
    x = x.swapaxes(0, axis).copy()  # along the first axis, a reduction is a few long loops
    x -= np.maximum.reduce(x)
    np.subtract(x, np.log(np.add.reduce(np.exp(x))), out=out.swapaxes(0, axis))


def _log_softmax_backward(out: Array, gradient: Array, result: Array, axis: int, _: object) -> None:
    total = np.add.reduce(gradient.swapaxes(0, axis).copy(), keepdims=True).swapaxes(0, axis)
    np.subtract(gradient, np.exp(result) * total, out=out)


def _gather(out: Array, x: Array, axis: int, index: Array) -> None:
    out[...] = x[_along(axis, index)]


def _scatter_add(out: Array, x: Array, axis: int, index: Array, source: Array) -> None:
    out[...] = x
    np.add.at(out, _along(axis, index), source[tuple(map(slice, index.shape))])


def _along(axis: int, index: Array) -> tuple[Array, ...]:
    places: list[Any] = list(_grid(index.shape))
    places[axis] = index
    return tuple(places)


_ones = cache(partial(np.ones, dtype=np.float32))
_zeros = cache(np.zeros)
_grid = cache(partial(np.indices, sparse=True))

_BY_OPERATIONS: dict[str, Callable[..., object]] = {
    "add.Tensor add.Scalar": np.add,
    "sub.Tensor sub.Scalar": np.subtract,
    "rsub.Scalar": lambda out, x, other, alpha=1: np.subtract(other, x * alpha, out=out),
    "mul.Tensor mul.Scalar": np.multiply,
    "div.Tensor div.Scalar": np.divide,
    "pow.Tensor_Scalar": lambda out, x, exponent: _copy(out, x**exponent),
    "addcmul": lambda out, x, first, second: np.add(x, np.multiply(first, second, dtype=out.dtype), out=out),
    "sqrt": np.sqrt,
    "softplus": lambda out, x: np.logaddexp(x, 0, out=out),
    "softplus_backward": lambda out, gradient, x, *_: np.divide(gradient, 1 + np.exp(-x), out=out),
    "neg": np.negative,
    "exp": np.exp,
    "tanh": np.tanh,
    "relu": lambda out, x: np.maximum(x, _zeros(x.shape, x.dtype), out=out),  # four times as fast as with a 0
    "minimum": np.minimum,
    "clamp clamp.Tensor": _clamp,
    "eq.Tensor eq.Scalar": np.equal,
    "lt.Tensor lt.Scalar": np.less,
    "le.Tensor le.Scalar": np.less_equal,
    "gt.Tensor gt.Scalar": np.greater,
    "ge.Tensor ge.Scalar": np.greater_equal,
    "logical_and": np.logical_and,
    "where.self": lambda out, *arguments: _copy(out, np.where(*arguments)),
    "masked_fill.Scalar": lambda out, x, mask, value: _copy(out, np.where(mask, value, x)),
    "sum sum.dim_IntList": _sum,
    "amin": lambda out, x, axes=(), keep=False: np.minimum.reduce(x, tuple(axes) or None, out=out, keepdims=keep),
    "mean mean.dim": _mean,
    "argmax": lambda out, x, axis=None, keep=False: x.argmax(axis, out=out, keepdims=keep),
    "dot": np.matmul,
    "mm": lambda out, x, y: x.dot(y, out),
    "addmm": lambda out, bias, x, weight: np.add(x.dot(weight, out), bias, out),
    "cat cat.out": lambda out, parts, axis=0: np.concatenate(parts, axis, out=out),
    "gather": _gather,
    "scatter_add": _scatter_add,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "tanh_backward": lambda out, gradient, result: np.multiply(gradient, 1 - result * result, out=out),
    "threshold_backward": lambda out, gradient, x, limit: np.multiply(gradient, x > limit, out=out),
    "clone _to_copy scalar_tensor": _copy,
    "ones_like": lambda out, _: out.fill(1),
    "zeros zeros_like new_zeros": lambda out, *_: out.fill(0),
}
_KERNELS = {name: kernel for names, kernel in _BY_OPERATIONS.items() for name in names.split()}
