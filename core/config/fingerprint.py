"""A digest of a value that JSON cannot hold, which is the same in every process and on every machine.

Data counts by value. Functions and classes count by name, so that their code may be edited between resumes.
"""

import dataclasses
import datetime
import enum
import functools
import hashlib
import numbers
import os
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Mapping, Set
from pathlib import Path, PurePath
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np

from muster.core.system.packages import is_built_in, package_of
from muster.core.system.pickle_for_child import CONFIG_MODULE

_MAX_DEPTH = 8
_VALUES = (str, bytes, numbers.Number, range, slice, enum.Enum, datetime.date, datetime.timedelta, type(None))


def name_of(value: Any) -> str:
    return str(getattr(value, "__qualname__", type(value).__name__))


def fingerprint(value: Any, *, with_weights: bool) -> tuple[str, list[PurePath]]:
    """Return the value's digest, and the paths in it. Only a path's last name is in the digest.

    A torch module's weights count only `with_weights`: a policy's are new in each process, and then replaced.
    """
    paths: list[PurePath] = []

    def describe(value: Any, depth: int) -> Any:
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, _VALUES):
            return repr(value)
        if isinstance(value, PurePath):
            paths.append(value)
            return value.name
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            value = value.detach().cpu().double().numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.dtype.name, value.shape, _digest(value.tobytes())
        if depth == _MAX_DEPTH:
            return name_of(value)
        if isinstance(value, Set):
            items = sorted(value, key=repr)  # so that the paths in it have an order
            return sorted(repr(describe(item, depth + 1)) for item in items)
        if isinstance(value, Mapping):
            return sorted(repr(describe(item, depth + 1)) for item in value.items())
        if isinstance(value, list | tuple | deque | np.ndarray):
            return [describe(item, depth + 1) for item in (value.flat if isinstance(value, np.ndarray) else value)]
        if is_built_in(_class_of(value)):  # its names may change with a release
            parts = vars(value).values() if dataclasses.is_dataclass(value) and not isinstance(value, type) else ()
            return "muster", sorted(
                name_of(part) for part in parts if callable(part) and not is_built_in(_class_of(part))
            )
        return name_of(value), describe(_contents(value, with_weights), depth + 1)

    return _digest(repr(describe(value, 0)).encode()), paths


def place_of(path: PurePath) -> str:
    """Spell a path so that it stays the same when its project moves: from the config's folder, if it is absolute."""
    config_file = getattr(sys.modules.get(CONFIG_MODULE), "__file__", None)
    project = Path(config_file).parent if config_file else Path.cwd()
    if not path.is_absolute() or path.anchor != project.anchor:
        return path.as_posix()
    return Path(os.path.relpath(path, project)).as_posix()


def _contents(value: Any, with_weights: bool) -> Any:
    """Return the data in an object, or None for one that differs between processes, such as a lock."""
    if isinstance(value, functools.partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__self__
    if hasattr(value, "__qualname__"):
        return None
    if hasattr(value, "state_dict"):
        return value.state_dict() if with_weights else None
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    if package_of(_class_of(value)) in sys.stdlib_module_names and not isinstance(value, SimpleNamespace | Namespace):
        return None
    return {name: item for name, item in getattr(value, "__dict__", {}).items() if not name.startswith("_")}


def _class_of(value: Any) -> Any:
    """Return a class or a function itself, and the type of any other value."""
    return value if hasattr(value, "__qualname__") else type(value)


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()
