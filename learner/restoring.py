"""Puts a stored `Description` back into a newly built learn mode."""

import math
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from muster.core.data.archive import Array
from muster.core.system.errors import ConfigError
from muster.learner.describing import Node, Origins
from muster.policy.tensors import to_tensors


class Restoration:
    def __init__(self, origins: Origins, data: Array, parts: dict[str, Any], device: torch.device) -> None:
        self._origins, self._data, self._parts, self._device = origins, data, parts, device
        self._made: dict[int, Any] = {}

    def fill(self, target: Any, layout: dict[str, Any]) -> None:
        for name, node in layout.items():
            object.__setattr__(target, name, self._restore(node))  # a dataclass may be frozen

    def _restore(self, node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if node["form"] == "same":
            return self._made[node["as"]]
        own = self._origins.objects.get(node["origin"])
        value = self._made[node.get("number", -1)] = self._build(node, own)
        return value

    def _build(self, node: Node, own: Any) -> Any:
        """Return the value that a node describes. `own` is what the constructor made in its place, if anything."""
        match node["form"]:
            case "array":
                return self._array(node, own)
            case "member":
                return self._class(node)[node["name"]]
            case "immutable":
                kind, items = self._class(node) if own is None else type(own), map(self._restore, node["items"])
                return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(list(items))
            case "object":
                return self._object(node, own)
            case "part" | "stateful" | "generator" if own is None:
                raise ConfigError(f"policy: the checkpoint has self.{node['origin']}, which learn mode lacks.")
            case "part":
                own.load_state_dict(to_tensors(self._parts[node["path"]]))
            case "stateful":
                own.load_state_dict(self._restore(node["state"]))
            case "generator" if isinstance(own, np.random.Generator):
                own.bit_generator.state = self._restore(node["state"])
            case "generator":
                (own.setstate if isinstance(own, random.Random) else own.set_state)(self._restore(node["state"]))
        return own

    def _array(self, node: Node, own: Any) -> Any:
        if "path" in node:
            array = self._parts[node["path"]]
        else:
            array = np.frombuffer(self._data, node["dtype"], math.prod(node["shape"]), node["at"])
            array = array.reshape(node["shape"]).copy()
        if node["as"] in ("bytes", "scalar"):
            return array.tobytes() if node["as"] == "bytes" else array[()]
        if node["as"] != "tensor":
            if not isinstance(own, np.ndarray) or own.shape != array.shape or not own.flags.writeable:
                return array
            own[...] = array
            return own
        tensor = torch.from_numpy(array).to("cpu" if node["on_cpu"] else self._device)
        if not isinstance(own, Tensor) or own.shape != tensor.shape:
            return tensor.requires_grad_(node["learns"])
        if not torch.equal(own, tensor := tensor.to(own.device)):  # a constant may be expanded, and refuse a write
            own.data.copy_(tensor)
        return own

    def _object(self, node: Node, own: Any) -> Any:
        if own is None:
            kind = self._class(node)
            built_in = next(base for base in kind.__mro__ if base.__module__ in ("builtins", "collections", "types"))
            own = built_in.__new__(kind)
            if isinstance(own, deque):
                deque.__init__(own, maxlen=node["limit"])
        self._made[node["number"]] = own
        self.fill(own, node.get("attributes", {}))
        if "items" in node:
            keys, items = (list(map(self._restore, node.get(name, ()))) for name in ("keys", "items"))
            own.clear()
            if isinstance(own, dict):
                for key, item in zip(keys, items, strict=True):
                    own[key] = item
            else:
                (own.update if isinstance(own, set) else own.extend)(items)
        return own

    def _class(self, node: Node) -> Any:
        if node["class"] not in self._origins.classes:
            raise ConfigError(f"policy: the checkpoint has a {node['class']}, a class that learn mode's file lacks.")
        return self._origins.classes[node["class"]]
