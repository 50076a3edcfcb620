"""Refuses networks, batches and replays that the memory cannot hold, before they are allocated."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import pairwise

import psutil

from muster.core.data.spaces import Spaces
from muster.core.protocol.pacing import Pacing
from muster.core.system.errors import ConfigError
from muster.core.system.memory import memory_limit
from muster.policy.observations.pipeline import Pipeline
from muster.policy.observations.preprocess import is_vector
from muster.policy.replay.rounds import ReplaySettings
from muster.policy.settings import ActorCriticModel, PolicySettings, WithMemory
from muster.policy.state import Shared

Declared = dict[str, Shared]

COPIES_TO_ACT = 3
"""Copies of the weights that acting holds: its own, a snapshot's bytes, and the arrays read from those."""
COPIES_TO_LEARN = 5
"""Copies that learning holds: the weights, their gradient before and after flattening, and Adam's two moments."""

_STEP_BYTES = 31
"""A step's reward and flags, and its links and priority in a replay."""
_BATCH, _REPLAY, _MINIBATCH = "policy.collect.steps", "policy.learn.replay.size", "policy.learn.batch_size"


def build_if_it_fits(build: Callable[[], Declared], settings: PolicySettings, spaces: Spaces, copies: int) -> Declared:
    """Build the shared state. Its size is estimated from the layers' widths first, and measured afterwards."""
    _refuse_weights(_least_weight_bytes(settings, spaces), copies)
    try:
        declared = build()
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        raise ConfigError(f"policy.model: its weights do not fit in memory. {error}") from None
    tensors = (each for shared in declared.values() for each in (*shared.module.parameters(), *shared.module.buffers()))
    _refuse_weights(sum(tensor.nbytes for tensor in tensors), copies)
    return declared


def check_learner(settings: PolicySettings, pacing: Pacing, spaces: Spaces) -> None:
    """Refuse a batch or replay that does not fit beside what the process holds already, such as a dataset.

    A replay takes its memory only as it fills, so one that is too large would otherwise end a run late.
    """
    counts, each = {_BATCH: pacing.steps}, Counter[str]()
    if isinstance(size := getattr(getattr(settings, "learn", None), "batch_size", None), int):
        counts[_MINIBATCH] = size if pacing.is_replayed or pacing.updates else min(size, pacing.steps)
    if isinstance(settings, ReplaySettings):
        counts[_REPLAY] = settings.learn.replay.size
    weights = 0
    for group in spaces.by_group.values():
        pipeline = Pipeline(settings.preprocess, group.spaces)
        each.update(_step_bytes(settings, pipeline, agents=1 if spaces.takes_turns else len(group.agents)))
        weights += _least_weight_bytes(settings, pipeline.spaces)
    _refuse_weights(weights, COPIES_TO_LEARN)
    held = psutil.Process().memory_info().rss + COPIES_TO_LEARN * weights
    needs = {key: count * each[key] for key, count in counts.items()}
    key, total = max(needs, key=needs.__getitem__), held + sum(needs.values())
    limit, owner = memory_limit()
    if total > limit and needs[key]:
        raise ConfigError(
            f"{key}: {counts[key]:,} steps need {_show(needs[key])} of memory, and the learner {_show(total)} in all, "
            f"but {owner} {_show(limit)}. Lower it to well under "
            f"{max(0, counts[key] - (total - limit) // each[key]):,}, or store smaller observations."
        )


def _step_bytes(settings: PolicySettings, pipeline: Pipeline, agents: int) -> dict[str, int]:
    """Return the bytes of a group's step in a batch, a replay and a minibatch, by the key that sizes each."""
    spaces = pipeline.spaces
    parts = spaces.stored | spaces.privileged
    step = spaces.action.size * (4 if spaces.action.kind == "box" else 8) + _STEP_BYTES
    whole = step + sum(part.nbytes for part in parts.values())
    is_normalized = any(step.type == "normalize" for step in settings.preprocess)
    normalized = sum(4 * part.size for part in parts.values() if is_normalized and is_vector(part))
    views = 2 if isinstance(settings, ReplaySettings) else 1  # a sample also has the next observations
    memory = 0
    if isinstance(model := getattr(settings, "model", None), WithMemory) and model.recurrent:
        memory = 4 * model.recurrent.layers * model.recurrent.size * (2 if model.recurrent.type == "lstm" else 1)
    return {
        _BATCH: agents * (2 * whole + normalized),  # the fragments, and the batch that joins them
        _REPLAY: step + memory + sum(part.nbytes // part.frames for part in parts.values()),
        _MINIBATCH: views * (whole + normalized + 4 * sum(_widths(settings, spaces))),
    }


def _widths(settings: PolicySettings, spaces: Spaces) -> list[int]:
    """Return the widths of the dense network's input and layers. A discrete part is as wide as its one-hot code."""
    model, parts = getattr(settings, "model", None), spaces.observation.values()
    inputs = sum(sum(part.choices) if part.kind == "discrete" else part.size * is_vector(part) for part in parts)
    first = 0 if getattr(model, "encoder", None) else inputs
    return [first, *getattr(model, "hidden", []), *getattr(model, "head_hidden", [])]


def _least_weight_bytes(settings: PolicySettings, spaces: Spaces) -> int:
    """Return the bytes of the dense and recurrent matrices, of the policy and of any critic that mirrors it."""
    model = getattr(settings, "model", None)
    count = sum(map(math.prod, pairwise(_widths(settings, spaces))))
    if isinstance(model, WithMemory) and model.recurrent:
        count += 3 * model.recurrent.size**2 * (2 * model.recurrent.layers - 1)
    has_twin = isinstance(model, ActorCriticModel) and not model.share_encoder and model.critic_hidden is None
    return 4 * count * (2 if has_twin else 1)


def _refuse_weights(size: int, copies: int) -> None:
    limit, owner = memory_limit()
    if copies * size > limit:
        raise ConfigError(
            f"policy.model: its weights take at least {_show(size)} of memory, and working with them "
            f"{_show(copies * size)}, but {owner} {_show(limit)}. Use smaller layers, as in policy.model.hidden."
        )


def _show(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
