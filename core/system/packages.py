"""Which package a class or a function comes from."""

from typing import Any


def package_of(code: Any) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def is_built_in(code: Any) -> bool:
    """Return whether a class or a function is Muster's own. A user's subclass of a built-in class is not."""
    return package_of(code) == "muster"
