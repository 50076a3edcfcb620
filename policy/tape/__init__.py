"""Records the tensor operations of a function once, backward pass included, and plays them back on later calls.

At RL's sizes, torch spends several times longer on dispatching, autograd and allocation than on the maths.
A tape has none of those: each operation reads and writes the buffers that it had when it was recorded, and
views cost nothing. It is to a CPU what a CUDA graph is to a GPU, and has the same rule. A taped function
may depend only on its arguments and on tensors that change in place, and may not branch on their values.

All use of torch's private API is in this package. It is tried when first needed, and plain torch stands in for it.
"""

import functools
import logging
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
from muster.policy.tape.precision import has_bfloat16, in_bfloat16

__all__ = ["tapeable", "taped", "untaped"]

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TAPES = 32
"""The most tapes of one function. Each set of shapes needs its own, and further ones run in plain torch."""
_MAX_BYTES = 2**20
"""The most bytes in a taped call's arguments. With more, the maths outweighs the overhead that a tape saves."""
_AUDIT_EVERY_CALLS = 2**13
"""The most calls between two audits, each of which takes as long as about 50 calls."""

_ARRAYS = (np.ndarray, Tensor)

_recording = threading.local()
_rule: Literal["never", "always"] | None = None

warn: Callable[[str], None] = warnings.warn
"""Reports a fallback to plain torch. A worker replaces it, to reach the run's terminal."""
show_activity: Callable[[str], None] = logging.getLogger(__name__).info
"""Says that compiling has begun, or that learning goes on. A worker replaces it, to reach the run's status."""


def warn_of_fallback(what: str, error: Exception) -> None:
    warn(f"{what} cannot be used, so plain torch {torch.__version__} does its work, more slowly. {_first_line(error)}")


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextmanager
def taping(rule: Literal["never", "always"]) -> Iterator[None]:
    """Override taping for modes built in the block: "never" turns it off, and "always" makes a fallback an error."""
    global _rule
    before, _rule = _rule, rule
    try:
        yield
    finally:
        _rule = before


def can_tape(mode: Mode[Any]) -> bool:
    return _obstacle(mode) is None


def _obstacle(mode: Mode[Any]) -> str | None:
    """Return why the mode gets no tapes, or None if it does."""
    for code in (type(mode), *mode.state.code):
        if not is_tapeable(code):
            return f"{getattr(code, '__qualname__', code)} is not declared @tapeable"
    if isinstance(mode.settings, TapedSettings) and not mode.settings.tape:
        return "policy.tape is False"
    if mode.settings.sequence_length is not None:
        return "the model is recurrent"
    if any(space.picture_axis is not None for space in mode.spaces.stored.values()):
        return "the observations hold images"
    return None if mode.state.device.type == "cpu" else "the device is not a CPU"


def speed_settings(mode: Mode[Any]) -> tuple[bool, bool]:
    """Return whether the config asks to compile the mode, and for bfloat16. Both are for learn mode alone."""
    if not (isinstance(mode, LearnMode) and isinstance(mode.settings, TapedSettings)):
        return False, False
    return mode.settings.compile is True, mode.settings.precision == "bfloat16"


def check_speed_settings(mode: Mode[Any]) -> None:
    """Warn if a mode that has been built cannot use `policy.compile` or `policy.precision`."""
    compiles, rounds = speed_settings(mode)
    no_update = None if mode.state.has_taped_function else "this algorithm has no taped update"
    problems = []
    if compiles and (reason := no_update or _obstacle(mode)):
        problems.append(f"policy.compile has no effect, since {reason}.")
    if rounds and (no_update or not has_bfloat16(mode.state.device)):
        problems.append(f"policy.precision has no effect, since {no_update or 'the device has no bfloat16'}.")
    if problems:
        warn(" ".join(problems))


def taped(mode: Mode[Any], function: Callable[P, R]) -> Callable[P, R]:
    """Return the function, played from tapes if the mode is `tapeable`. Its float arguments then reach it as tensors.

    It takes tensors, floats and constants, also in tuples, lists and dicts. It returns tensors in tuples and dicts.
    """
    mode.state.has_taped_function = True
    if speed_settings(mode)[1] and has_bfloat16(mode.state.device):
        function = in_bfloat16(function)
    return _Tapes(mode, function).call if _rule != "never" and can_tape(mode) else function


class _Tapes:
    """The tapes of one function, by the shapes of its arguments."""

    def __init__(self, mode: Mode[Any], function: Callable[..., Any]) -> None:
        self._mode, self._function, self._is_strict = mode, function, _rule == "always"
        self._tapes: dict[Hashable, Any] = {}
        self._room, self._compiles = _MAX_TAPES, speed_settings(mode)[0]
        self._is_audited = not all(map(is_built_in, [type(mode), *mode.state.code]))
        """False if all the code is Muster's own, which its tests check."""
        self._calls: Counter[Any] = Counter()

    def call(self, *args: Any, **kwargs: Any) -> Any:
        values: list[Any] = []
        shapes: list[Hashable] = []
        _flatten((*args, kwargs), values, shapes)
        if (tape := self._tapes.get(key := tuple(shapes))) is None:
            is_large = sum(getattr(value, "nbytes", 0) for value in values) > _MAX_BYTES and not self._compiles
            if len(self._tapes) >= self._room or is_large:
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
        tape = Tape(self._function, args, kwargs)
        if self._compiles:
            show_activity("compiling its update, which may take a minute")
            try:
                from muster.policy.tape.compiler import CompiledTape

                return CompiledTape(self._function, args, kwargs)
            except Exception as error:
                self._compiles = False
                warn(f"policy.compile has no effect, since torch could not compile an update. {_first_line(error)}")
            finally:
                show_activity("learning")
        return tape

    def _give_up(self, error: Exception) -> None:
        if self._is_strict:
            from muster.policy.tape.audit import false_declaration

            raise false_declaration(self._mode, str(error)) from error
        self._room = 0
        warn_of_fallback("A tape", error)

    def _audit(self, tape: Any, args: Any, kwargs: Any) -> None:
        """Look for a false declaration before calls 2, 4, 8 and so on, and from then on at regular intervals."""
        self._calls[tape] = calls = self._calls[tape] + 1
        if calls > 1 and (calls.bit_count() == 1 or calls % _AUDIT_EVERY_CALLS == 0):
            from muster.policy.tape.audit import audit

            audit(self._mode, tape, self._function, args, kwargs)


def untaped(function: Callable[P, None], *, can_wait: bool = False) -> Callable[P, None]:
    """Make tapes call the function anew each time, so it may keep counts, branch, or talk to other processes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if (tape := _current_recording()) is None:
            return function(*args, **kwargs)
        tape.add_call(function, args, kwargs, can_wait)

    return call


def afterwards(function: Callable[P, None]) -> Callable[P, None]:
    """Mark a function as `untaped` and as changing no tensor, so that a compiled tape can call it after its graph."""
    return untaped(function, can_wait=True)


def is_compiling() -> bool:
    """Return whether a function is being recorded for the compiler."""
    return bool(getattr(_current_recording(), "for_compiler", False))


def _current_recording() -> Any:
    """Return this thread's recording, or None. A script's `untaped` method can be pickled with this function alone."""
    return getattr(_recording, "tape", None)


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
        elif isinstance(item, (tuple, list)):
            shapes.append((type(item), len(item)))
            _flatten(item, values, shapes)
        elif isinstance(item, dict):
            shapes.append((dict, *item))
            _flatten(item.values(), values, shapes)
        else:
            shapes.append(item)
