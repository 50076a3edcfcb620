"""Chooses a role's device, and says which it was where the config leaves that open."""

from collections.abc import Callable
from typing import Literal

import torch

from muster.core.system.errors import ConfigError

Warn = Callable[..., None]


def choose_device(name: str, role: Literal["learner", "collector"], warn: Warn) -> torch.device:
    """Return the role's device. A plain "cuda" gets no index yet, since several learners on a host take one each."""
    key, work = f"system.{role}_device", "learning" if role == "learner" else "acting"
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if name == "auto":
            warn(f"{key} is 'auto': {work} on CUDA.")
        return torch.device("cuda")
    if name == "auto":
        reason = f"torch {torch.__version__} is built without CUDA"
        if torch.backends.cuda.is_built():
            reason = "torch finds no usable GPU. See nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES"
        warn(f"{key} is 'auto': {work} on the CPU, since {reason}.", topic=f"{role} device")
        return torch.device("cpu")
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except TypeError:
        reason = "it has no float64, in which running statistics are kept"
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
    raise ConfigError(f"{key}: cannot use {name!r}: {reason}. Use 'cpu' or 'auto'.")
