"""Chooses the learner's device, and says which it was where the config leaves that open."""

import torch

from muster.core.system.errors import ConfigError
from muster.worker.service import WorkerSignals


def choose_device(name: str, signals: WorkerSignals) -> torch.device:
    """A plain "cuda" stays plain, and no GPU is touched: several learners on a host take one each."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if name == "auto":
            signals.warn("system.learner_device is 'auto': learning on CUDA.")
        return torch.device("cuda")
    if name == "auto":
        reason = f"torch {torch.__version__} is built without CUDA"
        if torch.backends.cuda.is_built():
            reason = "torch finds no usable GPU. See nvidia-smi, the driver's version and CUDA_VISIBLE_DEVICES"
        signals.warn(f"system.learner_device is 'auto': learning on the CPU, since {reason}.", topic="learner device")
        return torch.device("cpu")
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except TypeError:
        reason = "it has no float64, in which running statistics are kept"
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
    raise ConfigError(f"system.learner_device: cannot use {name!r}: {reason}. Use 'cpu' or 'auto'.")
