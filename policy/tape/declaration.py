"""The `@tapeable` declaration: a promise that a class or a function may be recorded once and played back."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from muster.core.system.packages import is_built_in

C = TypeVar("C", bound=Callable[..., Any])

_MARK = "_declared_tapeable"
"""An attribute, so that it is pickled with a script's classes. It holds its owner, so that a wrapper cannot copy it."""
_OF_ANY_CLASS = (
    *("_abc_impl", "__abstractmethods__", "__annotations__", "__dict__", "__weakref__"),
    *("__orig_bases__", "__parameters__", "__slotnames__"),
)


def tapeable(code: C) -> C:
    """Declare that a mode, an encoder, or the modules of a `state` function may be recorded once and played back.

    Their recorded code may depend only on its arguments and on tensors that change in place, and may not branch on
    the values of either. A class is covered with all that it inherits. A subclass that adds code has to declare again.
    """
    setattr(code, _MARK, (code,))
    return code


def is_tapeable(code: Any) -> bool:
    """Return whether the function is declared, or whether declarations cover all the code of the class."""
    if not isinstance(code, type):
        return _is_declared(code)
    covered = {base for kind in code.__mro__ if _is_declared(kind) for base in kind.__mro__}
    return bool(covered) and not any(_is_patched(kind) if kind in covered else _has_code(kind) for kind in code.__mro__)


def _is_declared(code: Any) -> bool:
    return getattr(code, _MARK, (None,))[0] is code


def _has_code(kind: type) -> bool:
    return not all(_is_data(member) for name, member in vars(kind).items() if name not in _OF_ANY_CLASS)


def _is_data(value: Any) -> bool:
    return all(map(_is_data, value)) if isinstance(value, tuple) else isinstance(value, int | float | str | None)


def _is_patched(kind: type) -> bool:
    """Return whether this is a class of Muster's in which a program has replaced a method."""
    modules = [each.__globals__.get("__name__", "") for each in vars(kind).values() if inspect.isfunction(each)]
    return is_built_in(kind) and any(name.partition(".")[0] not in ("muster", "torch") for name in modules)
