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
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np
import torch
from torch import Tensor

from muster.core.system.packages import is_built_in
from muster.policy.contract import LearnMode, Mode
from muster.policy.settings import TapedSettings
from muster.policy.tape.declaration import is_tapeable, tapeable

__all__ = ["tapeable", "taped", "untaped"]

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TAPES = 32
"""The most tapes of one function. Each set of shapes needs its own, and further ones run in plain torch."""
_MAX_BYTES = 2**20
"""The most bytes in a taped call's arguments. With more, the maths outweighs the overhead that a tape saves."""


_ARRAYS = (np.ndarray, Tensor)

_recording = threading.local()
_rule: Literal["never", "always"] | None = None

warn: Callable[[str], None] = warnings.warn
"""Reports a fallback to plain torch. A worker replaces it, to reach the run's terminal."""


def warn_of_fallback(what: str, error: Exception) -> None:
    cause = f"{type(error).__name__}: {error}".splitlines()[0]
    warn(f"{what} cannot be used, so plain torch {torch.__version__} does its work, more slowly. {cause}")


@contextmanager
def taping(rule: Literal["never", "always"]) -> Iterator[None]:
    """For a check: the modes that are built in the block use no tape, or raise where a declared one cannot."""
    global _rule
    before, _rule = _rule, rule
    try:
        yield
    finally:
        _rule = before


def can_tape(mode: Mode[Any]) -> bool:
    """Return whether all the mode's code is declared `tapeable`, and its network is one that a tape speeds up."""
    settings = mode.settings
    return (
        all(map(is_tapeable, [type(mode), *mode.state.code]))
        and (settings.tape if isinstance(settings, TapedSettings) else True)
        and settings.sequence_length is None
        and all(space.picture_axis is None for space in mode.spaces.stored.values())
        and mode.state.device.type == "cpu"
    )


def taped(mode: Mode[Any], function: Callable[P, R]) -> Callable[P, R]:
    """Return the function, played from tapes if the mode is `tapeable`. Its float arguments then reach it as tensors.

    It takes tensors, floats and constants, also in tuples and dicts, and returns tensors in those, or None.
    """
    return _Tapes(mode, function).call if _rule != "never" and can_tape(mode) else function


class _Tapes:
    """The tapes of one function, by the shapes of its arguments."""

    def __init__(self, mode: Mode[Any], function: Callable[..., Any]) -> None:
        self._mode, self._function, self._is_strict = mode, function, _rule == "always"
        self._tapes: dict[Hashable, Any] = {}
        self._room = _MAX_TAPES
        self._is_audited = not all(map(is_built_in, [type(mode), *mode.state.code]))
        self._calls: Counter[Any] = Counter()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        shapes: list[Hashable] = []
        _flatten((*args, kwargs), values, shapes)
        if (tape := self._tapes.get(key := tuple(shapes))) is None:
            if len(self._tapes) >= self._room or sum(getattr(value, "nbytes", 0) for value in values) > _MAX_BYTES:
                return self._function(*args, **kwargs)
            try:
                tape = self._tapes[key] = self._record(args, kwargs)
            except Exception as error:
                result = self._function(*args, **kwargs)  # first, since the fault may be the function's own
                self._give_up(error)
                return result
        if self._is_audited:
            self._audit(tape, args, kwargs)
        return tape.play(values)

    def _record(self, args: Any, kwargs: Any) -> Any:
        from muster.policy.tape.recorder import Tape, self_test

        if not self._tapes:
            self_test(backward=isinstance(self._mode, LearnMode))
        return Tape(self._function, args, kwargs)

    def _give_up(self, error: Exception) -> None:
        if self._is_strict:
            from muster.policy.tape.audit import false_declaration

            raise false_declaration(self._mode, str(error)) from error
        self._room = 0
        warn_of_fallback("A tape", error)

    def _audit(self, tape: Any, args: Any, kwargs: Any) -> None:
        """Look for a false declaration before calls 2, 4, 8 and so on. Muster's own code is left to its tests."""
        self._calls[tape] += 1
        if self._calls[tape] > 1 and self._calls[tape].bit_count() == 1:
            from muster.policy.tape.audit import audit

            audit(self._mode, tape, self._function, args, kwargs)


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
