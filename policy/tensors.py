"""The tensors that go into a network, and their way to and from stored arrays."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

Tensors = dict[str, Tensor]


class Inputs(NamedTuple):
    """B sequences of T steps each, time first and flattened to T * B rows. When acting, T is 1."""

    observation: Tensors
    """[T * B, ...] per part, preprocessed and normalized."""
    memory: Tensor
    """[B, memory size], from before each sequence's first step."""
    mask: Tensor | None = None
    """[outputs, actions]: which actions are legal, if the env says."""
    keep: Tensor | None = None
    """[outputs]: the rows to give outputs for, the rest being padding. None for all."""
    episode: Tensor | None = None
    """[B, 2], on the CPU, when collecting a batch of episodes: each one's number in the batch, and its seed."""


def on_device(array: Any, device: torch.device) -> Tensor:
    """Return the array as a tensor on the device. A copy from pinned memory does not wait for the GPU's queue."""
    tensor = torch.from_numpy(array)
    if device.type == "cpu":
        return tensor
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def to_arrays(tree: Any) -> Any:
    """Return a `state_dict` with NumPy arrays in place of its tensors."""
    if isinstance(tree, Tensor):
        return tree.detach().cpu().numpy()
    if isinstance(tree, dict):
        return {key: to_arrays(item) for key, item in tree.items()}
    return [to_arrays(item) for item in tree] if isinstance(tree, list | tuple) else tree


def to_tensors(tree: Any) -> Any:
    if isinstance(tree, np.ndarray):
        return torch.from_numpy(tree)
    if isinstance(tree, dict):
        return {key: to_tensors(item) for key, item in tree.items()}
    return [to_tensors(item) for item in tree] if isinstance(tree, list) else tree
