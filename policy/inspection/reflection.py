"""Looks into a user's objects: whose class each has, and which attributes."""

import functools
import site
import sys
from pathlib import Path
from typing import Any

from muster.core.system.packages import package_of


@functools.cache
def is_standard(kind: type) -> bool:
    return package_of(kind) in sys.stdlib_module_names


@functools.cache
def is_installed(kind: type) -> bool:
    """Return whether the class belongs to Python or to an installed library, and not to the user's project."""
    file = getattr(sys.modules.get(package_of(kind)), "__file__", None) or ""
    return is_standard(kind) or any(
        map(Path(file).is_relative_to, [*site.getsitepackages(), site.getusersitepackages()])
    )


def attributes(value: Any) -> dict[str, Any]:
    slots = [getattr(kind, "__slots__", ()) for kind in type(value).__mro__]
    names = [name for each in slots for name in ([each] if isinstance(each, str) else each) if name[:2] != "__"]
    return {name: getattr(value, name) for name in names if hasattr(value, name)} | dict(getattr(value, "__dict__", {}))


def item_path(path: str, key: Any, index: int) -> str:
    """Return the path of a dict's item. It is the same in every process, which an arbitrary key's `repr` is not."""
    return f"{path}[{key if isinstance(key, str | int) else index!r}]"
