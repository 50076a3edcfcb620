"""Refuses networks, batches and replays that the memory cannot hold, before they are allocated."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from muster.core.data.spaces import Spaces
from muster.core.protocol.pacing import Pacing
from muster.core.system.errors import ConfigError
from muster.core.system.memory import memory_limit
from muster.policy.inspection.seeded import seeded
from muster.policy.replay.rounds import ReplaySettings
from muster.policy.settings import PolicySettings
from muster.policy.state import Shared

Declared = dict[str, Shared]

COPIES_TO_ACT = 3
"""The weights, a snapshot's bytes, and the arrays read from those."""
COPIES_TO_LEARN = 5
"""The weights, their gradient before and after it is flattened, and Adam's two moments."""

_SMALL_BYTES = 2**26
"""Networks up to this size are not worth a second build to measure."""
_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn)
_STEP_BYTES = 31
"""A step's reward and flags, and its links and priority in a replay."""


def build_if_it_fits(build: Callable[[], Declared], copies: int) -> Declared:
    with _Meter(build, copies):
        return build()


def check_learner(
    settings: PolicySettings, pacing: Pacing, spaces: Spaces, modules: list[nn.Module], copies: int
) -> None:
    """A replay takes its memory only as it fills, so one that is too large would end a run late."""
    sizes = [(part.size * np.dtype(part.dtype).itemsize, part.frames) for part in spaces.stored.values()]
    step = spaces.action.size * (4 if spaces.action.kind == "box" else 8) + _STEP_BYTES
    whole = step + sum(size for size, _ in sizes)
    needs = {"policy.collect.steps": (pacing.steps, 2 * whole)}  # the fragments, and the batch that joins them
    if isinstance(settings, ReplaySettings):
        memory = max((getattr(each, "memory_size", 0) for module in modules for each in module.modules()), default=0)
        row = step + 4 * memory + sum(size // frames for size, frames in sizes)
        needs["policy.learn.replay.size"] = settings.learn.replay.size, row
        needs["policy.learn.batch_size"] = settings.learn.batch_size, 2 * whole  # with the next observations
    key, (count, each) = max(needs.items(), key=lambda need: math.prod(need[1]))
    total, (limit, owner) = copies * _bytes(modules) + sum(map(math.prod, needs.values())), memory_limit()
    if total > limit:
        raise ConfigError(
            f"{key}: {count:,} steps need {_show(count * each)} of memory, and the learner {_show(total)} in all, "
            f"but {owner} {_show(limit)}. Lower it to well under {max(0, count - (total - limit) // each):,}, "
            "or store smaller observations."
        )


class _Meter(TorchFunctionMode):
    """Adds up the tensors that are asked for. Before they grow large, it measures a build that allocates nothing."""

    def __init__(self, build: Callable[[], Declared], copies: int) -> None:
        super().__init__()
        self._build, self._copies = build, copies
        self._asked, self._is_measured = 0, False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _FACTORIES:
            shape = args[0] if args and isinstance(args[0], tuple | list) else args
            self._asked += (size := 4 * math.prod(map(int, shape)))
            if self._asked > _SMALL_BYTES and not self._is_measured:
                self._is_measured = True
                self._refuse_over_limit(self._measure())
            if size > _SMALL_BYTES:
                self._refuse_over_limit(size)
        return function(*args, **(kwargs or {}))

    def _measure(self) -> int:
        try:
            with seeded(0), torch.device("meta"):
                return _bytes([shared.module for shared in self._build().values()])
        except Exception:  # a user's module may need real values, and then only its single tensors are checked
            return 0

    def _refuse_over_limit(self, weights: int) -> None:
        limit, owner = memory_limit()
        if self._copies * weights > limit:
            raise ConfigError(
                f"policy.model: its weights take {_show(weights)} of memory, and working with them "
                f"{_show(self._copies * weights)}, but {owner} {_show(limit)}. "
                "Use smaller layers, as in policy.model.hidden."
            )


def _bytes(modules: list[nn.Module]) -> int:
    return sum(tensor.nbytes for module in modules for tensor in (*module.parameters(), *module.buffers()))


def _show(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
