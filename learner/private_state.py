"""Finds learn mode's private state among its attributes, so that no algorithm can forget to save any."""

from typing import Any

import numpy as np
import torch

from muster.policy.contract import LearnMode
from muster.policy.tensors import to_arrays, to_tensors


def dump(mode: LearnMode[Any]) -> dict[str, Any]:
    """A file holds only arrays, so `kinds` says what each was."""
    private, kinds = {}, {}
    for name, value in vars(mode).items():
        if hasattr(value, "state_dict") and not mode.state.holds(value):
            private[name], kinds[name] = value.state_dict(), "stateful"
        elif isinstance(value, torch.Tensor | np.generic):
            private[name], kinds[name] = value, "tensor" if isinstance(value, torch.Tensor) else "scalar"
        elif isinstance(value, int | float | np.ndarray):
            private[name], kinds[name] = value, "plain"
    return {"private": to_arrays(private), "kinds": kinds}


def load(mode: LearnMode[Any], tree: dict[str, Any]) -> None:
    for name, stored in tree["private"].items():
        current: Any = getattr(mode, name, None)
        match tree["kinds"][name]:
            case "stateful":
                current.load_state_dict(to_tensors(stored))
            case "tensor" if isinstance(current, torch.nn.Parameter):  # in place, as an optimizer holds it
                current.data.copy_(to_tensors(stored))
            case "tensor":
                setattr(mode, name, to_tensors(stored).to(mode.state.device))
            case kind:
                setattr(mode, name, stored[()] if kind == "scalar" else stored)
