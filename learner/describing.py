"""Describes learn mode's attributes as JSON and arrays, or refuses one whose state would be lost.

Numbers, strings and None stand for themselves. All else is a node: a dict with its `form`, and with an `origin`
if the constructor made it. That is the path where a new learner finds its own, to restore it in place. So whatever
else holds the object, an optimizer say, still does, and a logger or a function need not be stored at all.
"""

import array
import dataclasses
import enum
import queue
import random
from collections import Counter, OrderedDict, deque
from collections.abc import Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from muster.core.data.archive import Arrays
from muster.core.data.fragment import Fragment
from muster.core.system.errors import ConfigError
from muster.core.system.packages import is_built_in, package_of
from muster.policy.inspection.reflection import attributes, is_installed, is_standard, item_path
from muster.policy.learning.batch import Batch
from muster.policy.tensors import Inputs, to_arrays

Node = dict[str, Any]

_CONTAINERS = (list, set, deque, dict, OrderedDict, Counter, tuple, frozenset)
_RECORDS = (SimpleNamespace, torch.Size, Batch, Fragment, Inputs)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class Origins:
    """The objects that learn mode had when it was built, by path. Those in `fixed` are saved elsewhere or constant."""

    def __init__(self, fixed: dict[str, Any]) -> None:
        self.objects = dict(fixed)
        self.paths = {id(value): path for path, value in fixed.items()}
        self.fixed = set(self.paths)
        self.classes: dict[str, type] = {kind.__qualname__: kind for kind in (*_CONTAINERS, *_RECORDS)}
        """The classes that a checkpoint may name: these, and the user's beside learn mode. None of their code runs."""
        self._package = package_of(type(fixed["self"]))
        self._searched: set[type] = set()
        self.add_classes_beside(type(fixed["self"]))

    def is_plain(self, kind: type) -> bool:
        """Return whether an instance is known to have all its state in its attributes or items."""
        is_record = dataclasses.is_dataclass(kind) or issubclass(kind, SimpleNamespace | tuple)
        return is_record or package_of(kind) in (self._package, "muster") or not is_installed(kind)

    def add_classes_beside(self, kind: type) -> None:
        if kind in self._searched or is_standard(kind):
            return
        self._searched.add(kind)
        members = [member for base in kind.__mro__ if not is_built_in(base) for member in vars(base).values()]
        for each in (kind, *members, *(item for one in members for item in getattr(one, "__globals__", {}).values())):
            if isinstance(each, type) and self.is_plain(each) and not hasattr(each, "__del__"):
                self.classes.setdefault(each.__qualname__, each)


class Description:
    """One walk over some attributes. The first, right after the constructor, fills `origins` in."""

    def __init__(self, values: Node, origins: Origins, *, is_first: bool = False, has_data: bool = True) -> None:
        self.data = bytearray()
        """The arrays inside others, end to end. A list may hold a million, which is too many for a file's header."""
        self.arrays: Arrays = {}
        """The arrays that are direct attributes of learn mode."""
        self.parts: dict[str, Any] = {}
        """By path: the modules, the optimizers and Muster's own objects, whose `state_dict` is stored as it is."""
        self._origins, self._is_first, self._has_data = origins, is_first, has_data
        self._seen: dict[int, tuple[int, Any]] = {}
        self.layout = {name: self._describe(value, name) for name, value in values.items()}

    def _describe(self, value: Any, path: str) -> Any:
        origins = self._origins
        if value is None or type(value) in (bool, int, float):
            return value
        if self._is_first:
            origins.objects[path] = value
            origins.paths.setdefault(id(value), path)
        if type(value) is str:  # an unchanged one may name a folder or a device, which a new learner knows better
            return {"form": "kept", "origin": path} if origins.objects.get(path) is value else value
        if id(value) in self._seen:
            return {"form": "same", "as": self._seen[id(value)][0]}
        node: Node = {"number": len(self._seen), "origin": origins.paths.get(id(value))}
        self._seen[id(value)] = node["number"], value
        return node | ({"form": "kept"} if id(value) in origins.fixed else self._contents(value, path))

    def _contents(self, value: Any, path: str) -> Node:
        kind = type(value)
        if isinstance(value, Tensor | np.ndarray | np.generic | bytes):
            return self._array(value, path)
        if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
            if isinstance(value, nn.Module | torch.optim.Optimizer) or is_built_in(kind):
                self.parts[path] = value
                return self._in_place(value, path) | {"form": "part", "path": path}
            state = self._describe(value.state_dict(), f"{path}.state_dict()")
            return self._in_place(value, path) | {"form": "stateful", "state": state}
        if isinstance(value, _GENERATORS):
            state = self._describe(_state_of(value), f"{path}.state")
            return self._in_place(value, path) | {"form": "generator", "state": state}
        is_iterator = isinstance(value, Iterator) and package_of(kind) in ("builtins", "itertools")
        if is_iterator or isinstance(value, array.array | bytearray | queue.Queue):
            raise _refusal(path, f"is a {kind.__name__}", "Keep a list, an array or a count in its place.")
        if isinstance(value, enum.Enum) and self._origins.classes.get(kind.__qualname__) is kind:
            return {"form": "member", "class": kind.__qualname__, "name": value.name}
        if isinstance(value, _CONTAINERS) or self._has_state(value):
            return self._object(value, path)
        if id(value) in self._origins.paths:  # a logger, a file, a function or the like
            return {"form": "kept"}
        if type(before := self._origins.objects.get(path)) is kind and before == value:
            return {"form": "kept", "origin": path}
        raise _made_later(value, path)

    def _has_state(self, value: Any) -> bool:
        """Return whether the value's attributes must be saved. A library's object counts if it holds arrays."""
        if isinstance(value, type | ModuleType | BaseModel | enum.Enum):
            return False
        kind: type = type(value)
        held = () if is_standard(kind) else attributes(value).values()
        return self._origins.is_plain(kind) or any(isinstance(item, Tensor | np.ndarray) for item in held)

    def _in_place(self, value: Any, path: str) -> Node:
        """Return the origin of the object that the value replaced, into which a new learner will restore it."""
        if id(value) in self._origins.paths:
            return {}
        before = self._origins.objects.get(path)
        if type(before) is not type(value) or id(before) in self._seen:
            raise _made_later(value, path)
        self._seen[id(before)] = self._seen[id(value)][0], before
        return {"origin": path}

    def _array(self, value: Any, path: str) -> Node:
        dtype = getattr(value, "dtype", None)
        if getattr(value, "is_sparse", False) or dtype is torch.bfloat16 or getattr(dtype, "kind", "") in ("O", "V"):
            raise _refusal(path, f"is sparse, or has the dtype {dtype}", "Keep a list, or a dense array of numbers.")
        if not self._has_data:
            return {}
        stored = np.frombuffer(value, np.uint8) if dtype is None else np.asarray(to_arrays(value))
        node: Node = {"form": "array"}
        if path.isidentifier() and stored.dtype.kind in "biuf":
            node["path"], self.arrays[path] = path, stored
        else:
            node |= {"dtype": stored.dtype.str, "shape": stored.shape, "at": len(self.data)}
            self.data += stored.tobytes()
        if isinstance(value, Tensor):
            return node | {"as": "tensor", "on_cpu": value.is_cpu, "learns": value.requires_grad and value.is_leaf}
        return node | {"as": "scalar" if isinstance(value, np.generic) else type(value).__name__}

    def _object(self, value: Any, path: str) -> Node:
        kind = type(value)
        if self._is_first:
            self._origins.add_classes_beside(kind)
        is_immutable = isinstance(value, tuple | frozenset)
        node: Node = {"form": "immutable" if is_immutable else "object", "class": kind.__qualname__}
        if self._origins.classes.get(kind.__qualname__) is not kind:
            node |= self._in_place(value, path)
        if held := attributes(value):
            node["attributes"] = {name: self._describe(item, f"{path}.{name}") for name, item in held.items()}
        if isinstance(value, dict):
            node["keys"] = [key if type(key) is str else self._describe(key, f"{path}.keys()") for key in value]
            pairs = enumerate(value.items())
            node["items"] = [self._describe(item, item_path(path, key, at)) for at, (key, item) in pairs]
        elif isinstance(value, _CONTAINERS):
            node["items"] = [self._describe(item, f"{path}[{at}]") for at, item in enumerate(value)]
        return node | ({"limit": value.maxlen} if isinstance(value, deque) else {})


def _state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def _made_later(value: Any, path: str) -> ConfigError:
    fix = "Make it in __init__, or keep it in a local variable."
    return _refusal(path, f"is a {type(value).__name__} that was made after __init__", fix)


def _refusal(path: str, problem: str, fix: str) -> ConfigError:
    return ConfigError(f"policy: learn mode's self.{path} {problem}, so a checkpoint cannot restore it. {fix}")
