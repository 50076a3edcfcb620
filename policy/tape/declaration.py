"""The declaration that a class or a function keeps the rule of a tape."""

import weakref
from collections.abc import Callable
from typing import Any, TypeVar

C = TypeVar("C", bound=Callable[..., Any])

_declared: weakref.WeakSet[Any] = weakref.WeakSet()
_OF_ANY_CLASS = ("_abc_impl", "__abstractmethods__", "__annotations__", "__dict__", "__weakref__")


def tapeable(code: C) -> C:
    """Declare that a mode, an encoder, or the modules of a `state` function may be recorded once and played back.

    Their recorded code may depend only on its arguments and on tensors that change in place, and may not branch on
    the values of either. A class is covered with all that it inherits. A subclass that adds code has to declare again.
    """
    _declared.add(code)
    return code


def is_tapeable(code: Any) -> bool:
    """Return whether the function is declared, or whether declarations cover all the code of the class."""
    if not isinstance(code, type):
        return any(code is each for each in _declared)  # a callable object may have no hash
    covered = {base for kind in code.__mro__ if kind in _declared for base in kind.__mro__}
    return bool(covered) and not any(_has_code(kind) for kind in code.__mro__ if kind not in covered)


def _has_code(kind: type) -> bool:
    members = [member for name, member in vars(kind).items() if name not in _OF_ANY_CLASS]
    return not all(isinstance(member, int | float | str | tuple | None) for member in members)
