"""torch's operations as calls of NumPy.

A kernel is a ufunc, or takes the output's buffer and then the arguments of torch's operation. It runs once, when a tape
is made, and yields the steps to play: views, indices and scratch arrays are then not made anew for every update.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import numpy as np

from muster.core.data.archive import Array

Step = Callable[[], object]
Steps = Iterable[Step]

_zeros = cache(np.zeros)


def bind(ufunc: Any, out: Array, *operands: Any) -> Step:
    """Return the step that applies a ufunc into `out`."""
    if out.dtype.kind == "f":  # or a Python number would be converted anew at each call
        operands = tuple(each if isinstance(each, np.ndarray) else np.array(each, out.dtype) for each in operands)
    return partial(ufunc, *operands, out=out)


def _copy(out: Array, source: Any) -> Steps:
    yield partial(out.__setitem__, ..., source)


def _assign(out: Array, compute: Callable[[], Any]) -> Steps:
    yield lambda: out.__setitem__(..., compute())


def _sum(out: Array, x: Array, axes: Any = (), keep: bool = False) -> Steps:
    """Sum along axes. A vector or a matrix is multiplied by ones, which NumPy does faster than it reduces."""
    if x.ndim == 1:
        x, axes, keep, out = x[None], [1], False, out.reshape(1)
    if x.ndim == 2 and axes and len(axes) == 1 and x.dtype == np.float32:
        rows = x if axes[0] % 2 else x.T
        yield partial(rows.dot, np.ones(rows.shape[1], np.float32), out.reshape(-1))
    else:
        yield partial(np.add.reduce, x, tuple(axes) if axes else None, out=out, keepdims=keep)


def _mean(out: Array, x: Array, axes: Any = (), keep: bool = False) -> Steps:
    yield from _sum(out, x, axes, keep)
    yield bind(np.multiply, out, out, out.size / x.size)


def _clamp(out: Array, x: Array, low: Any = None, high: Any = None) -> Steps:
    if low is not None:
        yield bind(np.maximum, out, x, low)
    if high is not None:
        yield bind(np.minimum, out, x if low is None else out, high)


def _addmm(out: Array, bias: Array, x: Array, weight: Array) -> Steps:
    yield partial(x.dot, weight, out)
    yield bind(np.add, out, out, bias)


def _log_softmax(out: Array, x: Array, axis: int, _: bool) -> Steps:
    shifted = x.swapaxes(0, axis).copy()  # along the first axis, a reduction is a few long loops
    powers, total = np.empty_like(shifted), np.empty_like(shifted[:1])
    yield from _copy(shifted, x.swapaxes(0, axis))
    yield partial(np.maximum.reduce, shifted, 0, None, total, True)
    yield bind(np.subtract, shifted, shifted, total)
    yield bind(np.exp, powers, shifted)
    yield from _sum(total, powers, [0], keep=True)
    yield bind(np.log, total, total)
    yield bind(np.subtract, out.swapaxes(0, axis), shifted, total)


def _log_softmax_backward(out: Array, gradient: Array, result: Array, axis: int, _: object) -> Steps:
    total = np.empty_like(gradient.take([0], axis))
    yield from _sum(total, gradient, [axis], keep=True)
    yield bind(np.exp, out, result)
    yield bind(np.multiply, out, out, total)
    yield bind(np.subtract, out, gradient, out)


def _tanh_backward(out: Array, gradient: Array, result: Array) -> Steps:
    yield bind(np.multiply, out, result, result)
    yield bind(np.subtract, out, 1, out)
    yield bind(np.multiply, out, gradient, out)


def _gather(out: Array, x: Array, axis: int, index: Array) -> Steps:
    return _assign(out, partial(x.__getitem__, _along(axis, index)))


def _scatter_add(out: Array, x: Array, axis: int, index: Array, source: Array) -> Steps:
    yield from _copy(out, x)
    yield partial(np.add.at, out, _along(axis, index), source[tuple(map(slice, index.shape))])


def _along(axis: int, index: Array) -> tuple[Array, ...]:
    places: list[Any] = list(np.indices(index.shape))
    places[axis] = index
    return tuple(places)


_BY_OPERATIONS: dict[str, Callable[..., Any]] = {
    "add.Tensor add.Scalar": np.add,
    "sub.Tensor sub.Scalar": np.subtract,
    "rsub.Scalar": lambda out, x, other: [bind(np.subtract, out, other, x)],
    "mul.Tensor mul.Scalar": np.multiply,
    "div.Tensor div.Scalar": np.divide,
    "pow.Tensor_Scalar": lambda out, x, exponent: _assign(out, lambda: x**exponent),
    "addcmul": lambda out, x, first, second: _assign(out, lambda: x + np.multiply(first, second, dtype=out.dtype)),
    "sqrt": np.sqrt,
    "softplus": lambda out, x: [bind(np.logaddexp, out, x, 0)],
    "softplus_backward": lambda out, gradient, x, *_: _assign(out, lambda: gradient / (1 + np.exp(-x))),
    "neg": np.negative,
    "exp": np.exp,
    "tanh": np.tanh,
    "relu": lambda out, x: [bind(np.maximum, out, x, _zeros(x.shape, x.dtype))],  # four times as fast as with a 0
    "minimum": np.minimum,
    "clamp clamp.Tensor": _clamp,
    "eq.Tensor eq.Scalar": np.equal,
    "lt.Tensor lt.Scalar": np.less,
    "le.Tensor le.Scalar": np.less_equal,
    "gt.Tensor gt.Scalar": np.greater,
    "ge.Tensor ge.Scalar": np.greater_equal,
    "logical_and": np.logical_and,
    "where.self": lambda out, *arguments: _assign(out, partial(np.where, *arguments)),
    "masked_fill.Scalar": lambda out, x, mask, value: _assign(out, partial(np.where, mask, value, x)),
    "sum sum.dim_IntList": _sum,
    "amin": lambda out, x, axes=(), keep=False: [partial(np.minimum.reduce, x, tuple(axes) or None, None, out, keep)],
    "mean mean.dim": _mean,
    "argmax": lambda out, x, axis=None, keep=False: [partial(x.argmax, axis, out, keepdims=keep)],
    "dot": np.matmul,
    "mm": lambda out, x, y: [partial(x.dot, y, out)],
    "addmm": _addmm,
    "cat cat.out": lambda out, parts, axis=0: [partial(np.concatenate, parts, axis, out)],
    "gather": _gather,
    "scatter_add": _scatter_add,
    "_log_softmax": _log_softmax,
    "_log_softmax_backward_data": _log_softmax_backward,
    "tanh_backward": _tanh_backward,
    "threshold_backward": lambda out, gradient, x, limit: [lambda: np.multiply(gradient, x > limit, out=out)],
    "clone _to_copy scalar_tensor": _copy,
    "ones_like": lambda out, _: _copy(out, 1),
    "zeros zeros_like new_zeros": lambda out, *_: _copy(out, 0),
}
KERNELS = {name: kernel for names, kernel in _BY_OPERATIONS.items() for name in names.split()}
