"""Seeds the global generators of Python, NumPy and torch."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    """Seed torch. Seeding every device is slow, so that is done only where one is named, or CUDA is in use."""
    is_cpu = (device is None or device.type == "cpu") and not torch.cuda.is_initialized()
    (torch.default_generator.manual_seed if is_cpu else torch.manual_seed)(seed)


def seed_all(seed: int, device: torch.device | None = None) -> None:
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for the block, and then restore the CPU's."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_all(seed, device)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
