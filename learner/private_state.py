"""Finds learn mode's private state among its attributes, so that no algorithm can forget to save any."""

import json
import re
from typing import Any

import numpy as np
import torch

from muster.core.data.versions import Tree
from muster.learner.describing import Description, Origins
from muster.learner.restoring import Restoration
from muster.policy.contract import LearnMode
from muster.policy.learning.optimizer import Optimizer
from muster.policy.tensors import to_arrays


class PrivateState:
    def __init__(self, mode: LearnMode[Any]) -> None:
        """Note the objects of a learn mode that has just been built."""
        self._mode = mode
        self._origins = Origins({"self": mode, "state": mode.state} | mode.state.members())
        first = Description(vars(mode), self._origins, is_first=True, has_data=False)
        self._holders = {re.split(r"\W", path)[0] for path in _optimizers(first)}

    def optimizers(self) -> dict[str, Optimizer | torch.optim.Optimizer]:
        """Return learn mode's optimizers, Muster's and torch's, by path."""
        holders = {name: value for name, value in vars(self._mode).items() if name in self._holders}
        return _optimizers(Description(holders, self._origins, has_data=False))

    def check(self) -> None:
        """Raise if an attribute of learn mode cannot be checkpointed."""
        Description(vars(self._mode), self._origins, has_data=False)

    def dump(self) -> Tree:
        description = Description(vars(self._mode), self._origins)
        parts = {path: to_arrays(part.state_dict()) for path, part in description.parts.items()}
        return {"private": parts | description.arrays} | _stored(description.layout, description.data)

    def load(self, tree: Tree) -> None:
        restoration = Restoration(self._origins, tree["arrays"], tree["private"], self._mode.state.device)
        restoration.fill(self._mode, json.loads(tree["layout"].tobytes()))


def with_layout(tree: Tree) -> Tree:
    """Upgrade a checkpoint of format 1, which has only direct attributes, and `kinds` to say what each was."""
    layout: Tree = {}
    for name, kind in tree.pop("kinds").items():
        node, value = {"origin": name, "path": name}, tree["private"][name]
        if kind == "stateful":
            layout[name] = node | {"form": "part"}
        elif isinstance(value, np.ndarray):
            layout[name] = node | {"form": "array", "as": kind, "on_cpu": False, "learns": False}
        else:
            layout[name] = value
    return tree | _stored(layout, bytearray())


def _stored(layout: Tree, data: bytearray) -> Tree:
    return {"layout": np.frombuffer(json.dumps(layout).encode(), np.uint8), "arrays": np.frombuffer(data, np.uint8)}


def _optimizers(description: Description) -> dict[str, Any]:
    parts = description.parts.items()
    return {path: part for path, part in parts if isinstance(part, Optimizer | torch.optim.Optimizer)}
