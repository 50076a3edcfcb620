"""Records the tensor operations of a function once, backward pass included, and plays them back on later calls.

At RL's sizes, torch spends several times longer on dispatching, autograd and allocation than on the maths.
A tape has none of those: each operation reads and writes the buffers that it had when it was recorded, and
views cost nothing. It is to a CPU what a CUDA graph is to a GPU, and has the same rule. A taped function
may depend only on its arguments and on tensors that change in place, and may not branch on their values.

All use of torch's private API is in this package. It is tried when first needed, and plain torch stands in for it.
"""

import functools
import threading
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from muster.core.system.packages import is_built_in
from muster.policy.contract import LearnMode, Mode
from muster.policy.settings import FeedForward, TapedSettings

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TAPES = 32
"""The most tapes of one function. Each set of shapes needs its own, and further ones run in plain torch."""
_MAX_BYTES = 2**20
"""The most bytes in a taped call's arguments. With more, the maths outweighs the overhead that a tape saves."""

_ARRAYS = (np.ndarray, Tensor)

_recording = threading.local()

warn: Callable[[str], None] = warnings.warn
"""Reports a fallback to plain torch. A worker replaces it, to reach the run's terminal."""


def warn_of_fallback(what: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    warn(f"{what} cannot be used, so plain torch {torch.__version__} does its work, more slowly. {cause}")


def can_tape(mode: Mode[Any]) -> bool:
    """Return whether the mode may be taped. Only built-in modes with dense networks may, and no subclass of them.

    No recording could see a Python counter or a number from NumPy, so a user's code always runs as it is written.
    """
    settings = mode.settings
    return (
        is_built_in(type(mode))
        and isinstance(settings, TapedSettings)
        and settings.tape
        and isinstance(settings.type, str)
        and ":" not in settings.type
        and isinstance(model := getattr(settings, "model", None), FeedForward)
        and model.encoder is None
        and settings.sequence_length is None
        and all(space.picture_axis is None for space in mode.spaces.stored.values())
        and mode.state.device.type == "cpu"
    )


def taped(mode: Mode[Any], function: Callable[P, R]) -> Callable[P, R]:
    """Return the function, played from tapes if the mode allows. Its float arguments then reach it as tensors."""
    if not can_tape(mode):
        return function
    tapes: dict[Hashable, Callable[[list[Any]], R]] = {}
    room = _MAX_TAPES

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        nonlocal room
        values: list[Any] = []
        shapes: list[Hashable] = []
        _flatten((*args, kwargs), values, shapes)
        if (play := tapes.get(key := tuple(shapes))) is None:
            if len(tapes) >= room or sum(getattr(value, "nbytes", 0) for value in values) > _MAX_BYTES:
                return function(*args, **kwargs)
            try:
                from muster.policy.tape.recorder import Tape, self_test

                if not tapes:
                    self_test(backward=isinstance(mode, LearnMode))
                play = tapes[key] = Tape(function, args, kwargs).play
            except Exception as error:
                result = function(*args, **kwargs)  # first, since the fault may be the function's own
                room = 0
                warn_of_fallback("A tape", error)
                return result
        return play(values)

    return call


def untaped(function: Callable[P, None]) -> Callable[P, None]:
    """Make tapes call the function anew each time, so it may keep counts, branch, or talk to other processes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if (tape := getattr(_recording, "tape", None)) is None:
            return function(*args, **kwargs)
        tape.add_call(function, args, kwargs)

    return call


def _flatten(items: Iterable[Any], values: list[Any], shapes: list[Hashable]) -> None:
    """Add the tensors, arrays and floats to `values`, and all else that there is to know of them to `shapes`."""
    for item in items:
        if item is None:
            shapes.append(None)
        elif isinstance(item, _ARRAYS):
            values.append(array := item if isinstance(item, np.ndarray) else item.numpy())
            shapes += array.shape, array.dtype
        elif isinstance(item, float):
            values.append(item)
            shapes.append(float)
        elif isinstance(item, tuple):
            shapes.append((tuple, len(item)))
            _flatten(item, values, shapes)
        elif isinstance(item, dict):
            shapes.append((dict, *item))
            _flatten(item.values(), values, shapes)
        else:
            shapes.append(item)
