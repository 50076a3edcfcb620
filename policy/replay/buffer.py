"""Experience replay: uniform or prioritized, as n-step transitions or as sequences for a recurrent network."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.learning import data_parallel
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import n_step_sums
from muster.policy.replay.hindsight import DESIRED, Hindsight, Relabelled
from muster.policy.replay.ring import Ring
from muster.policy.replay.rounds import ReplaySettings
from muster.policy.replay.sum_tree import SumTree
from muster.policy.state import SharedState
from muster.policy.tape import untaped
from muster.policy.tensors import Inputs, on_device, to_arrays

_DRAW_BYTES = 2**21
_PRIORITY_FLOOR = 1e-6
_MAX_ERROR_SHARE = 0.9
"""A sequence's priority is this much its largest error, and the rest its mean error (Kapturowski et al. 2019)."""


class Sample(NamedTuple):
    """Steps to learn from. Each tensor is [steps], and a network gives one output per step for either inputs."""

    inputs: Inputs
    action: Tensor
    reward: Tensor
    """The discounted sum of up to `n_step` rewards."""
    discount: Tensor
    """What the value of `next_inputs` counts for: zero after termination."""
    next_inputs: Inputs
    weight: Tensor
    """The importance weight of a prioritized draw."""

    def split(self, size: int) -> Iterator["Sample"]:
        """Transitions, in parts of this many."""
        parts = (_split(field, size) if isinstance(field, Inputs) else field.split(size) for field in self)
        return map(Sample, *parts)


def _split(inputs: Inputs, size: int) -> Iterator[Inputs]:
    observation = {name: part.split(size) for name, part in inputs.observation.items()}
    masks = None if inputs.mask is None else inputs.mask.split(size)
    for index, memory in enumerate(inputs.memory.split(size)):
        yield Inputs(
            {name: parts[index] for name, parts in observation.items()}, memory, masks[index] if masks else None
        )


class Replay:
    """Sampling uses NumPy's global generator, which is seeded for each learn task."""

    def __init__(self, settings: ReplaySettings, spaces: Spaces, state: SharedState, burn_in: int = 0) -> None:
        """With a recurrent model, each sequence begins with `burn_in` steps that only refresh its memory."""
        self._settings, self._buffer, self._state = settings, settings.learn.replay, state
        self._sequence_length, self._burn_in = settings.sequence_length, burn_in
        self._ring = Ring(self._buffer.size, spaces.stored)
        self._tree = SumTree(self._buffer.size)
        self._is_even = not self._buffer.prioritized and self._sequence_length is None
        """Then most rows can start a sample, and all of those are as likely."""
        self._observation_bytes = 256 + sum(4 * space.size for space in spaces.stored.values())  # with a draw's own
        self._top_priority = 1.0
        self._drawn = self._owners = np.zeros(0, np.int64)
        self._demonstrated = None if state.demonstrations is None else self._ring.pin(state.demonstrations)
        self._hindsight = Hindsight(settings, self._ring) if self._buffer.hindsight else None

    def add(self, batch: Batch) -> None:
        """New steps get the highest priority so far, so that each is seen soon."""
        places = self._ring.add(batch.fragment)
        if self._burn_in:  # a start waits at 0 until a step beyond its burn-in arrives, which may be rounds later
            self._tree.set(places, 0)
            self._tree.set(self._ring.starts_for(places, self._burn_in), self._top_priority)
        else:
            self._tree.set(places, self._ring.columns["can_start"][places] * self._top_priority)

    def samples(self, command: Command) -> Iterator[Sample]:
        """One for each update of the round. Uniform transitions are drawn for many updates at once."""
        left, size = int(command["round_updates"]), self._settings.learn.batch_size
        is_plain = self._is_even and data_parallel.count() == 1 and self._demonstrated is None and not self._hindsight
        at_once = max(1, _DRAW_BYTES // (size * self._observation_bytes)) if is_plain else 1
        while left:
            count = min(left, at_once)
            sample = self.sample(command, count)
            yield from [sample] if count == 1 else sample.split(size)
            left -= count

    def sample(self, command: Command, minibatches: int = 1) -> Sample:
        """With several learners, each gets its own part."""
        ring, learn = self._ring, self._settings.learn
        length = self._sequence_length or 1
        size = minibatches * max(1, learn.batch_size // length)
        shown = 0 if self._demonstrated is None else round(self._buffer.demonstration_share * size)
        self._drawn = starts = self._draw(size - shown)
        weight = self._tree.weights[starts] ** -command["importance_exponent"]
        if self._demonstrated is not None:  # they are drawn evenly, and need no correction
            starts = np.append(starts, np.random.choice(self._demonstrated, shown))
            weight = np.append(weight, np.full(shown, weight.max()))
        span = self._burn_in + length
        chain = ring.follow(starts, span + learn.n_step - 1)
        is_step = chain[1:] != chain[:-1]
        reward, count = n_step_sums(ring.columns["reward"][chain[:-1]], is_step, self._settings.gamma, learn.n_step)

        is_trained = is_step[:span]
        if self._burn_in:  # the memory at an episode's start cannot be stale
            is_trained[: self._burn_in] &= ring.is_first_step(starts)
        self._owners = np.nonzero(is_trained.T)[0]
        own = data_parallel.own_part(is_trained.sum(0))
        chain, reward, count, weight = chain[:, own], reward[:, own], count[:, own], weight[own] / weight.max()
        sequence, time = np.nonzero(is_trained[:, own].T)

        now, then = (time, sequence), (time + count[time, sequence], sequence)
        reward, terminal, new = reward[now], ring.columns["terminal"][chain[then]], None
        if self._hindsight is not None:  # for all learners' parts, so that they draw alike
            new = self._hindsight.relabel(starts).among(own)
            reward[new.steps], terminal[new.steps] = new.reward, new.terminal
        discount = self._settings.gamma ** count[now] * ~terminal
        inputs, next_inputs = self._inputs(chain, new, now, then)
        return Sample(
            inputs=inputs,
            action=self._tensor(ring.columns["action"][chain[now]]),
            reward=self._tensor(reward),
            discount=self._tensor(discount.astype(np.float32)),
            next_inputs=next_inputs,
            weight=self._tensor(weight.astype(np.float32)[sequence]),
        )

    @untaped
    def reprioritize(self, errors: Tensor) -> None:
        """Take the errors [steps] of the last sample."""
        if not self._buffer.prioritized:
            return
        sizes = np.nan_to_num(
            to_arrays(data_parallel.joined(errors).abs()), posinf=0
        )  # the optimizer reports a NaN loss
        largest, is_replayed = np.zeros(len(self._drawn)), self._owners < len(self._drawn)
        owners, sizes = self._owners[is_replayed], sizes[is_replayed]
        np.maximum.at(largest, owners, sizes)
        counts = np.bincount(owners, minlength=len(largest)).clip(min=1)
        mean = np.bincount(owners, sizes, len(largest)) / counts
        size = _MAX_ERROR_SHARE * largest + (1 - _MAX_ERROR_SHARE) * mean
        priorities = (size + _PRIORITY_FLOOR) ** self._buffer.priority_exponent
        self._top_priority = max(self._top_priority, float(priorities.max()))
        self._tree.set(self._drawn, priorities)

    def state_dict(self) -> dict[str, Any]:
        priorities = self._tree.weights[: self._ring.filled]
        return {"ring": self._ring.state_dict(), "priorities": priorities, "top_priority": self._top_priority}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ring.load_state_dict(state["ring"])
        self._tree.set(np.arange(self._ring.filled), np.asarray(state["priorities"])[: self._ring.filled])
        self._top_priority = state["top_priority"]

    def _draw(self, count: int) -> Array:
        while self._tree.total > 0:
            starts = self._draw_evenly(count) if self._is_even else self._tree.draw(count)
            if (is_whole := self._ring.has_history(starts)).all():
                return starts
            self._tree.set(starts[~is_whole], 0)
        raise ConfigError(
            "policy.learn.replay.size is too small to hold one step with its frames and its burn-in. Raise it."
        )

    def _draw_evenly(self, count: int) -> Array:
        """Quicker than the tree. As there, one large draw equals several small ones."""
        starts = np.zeros(0, np.int64)
        while missing := count - len(starts):
            places = (np.random.random(missing) * self._ring.filled).astype(np.int64)
            starts = np.append(starts, places[self._tree.weights[places] > 0])
        return starts

    def _inputs(self, chain: Array, new: Relabelled | None, *wanted: tuple[Array, Array]) -> list[Inputs]:
        """For each [time, sequence] index, the inputs that make a network give outputs for just those rows."""
        memory = self._tensor(self._ring.columns["memory"][chain[0]])
        if self._sequence_length is None:
            return [self._state.inputs(self._observations(chain[index], new), memory) for index in wanted]
        stored = self._observations(chain.ravel())
        whole = self._state.inputs(stored, memory)
        keeps = [self._tensor(np.ravel_multi_index(index, chain.shape)) for index in wanted]
        return [whole._replace(keep=keep, mask=stored[MASK][keep] if MASK in stored else None) for keep in keeps]

    def _observations(self, places: Array, new: Relabelled | None = None) -> dict[str, Tensor]:
        parts = self._ring.observations(places)
        if new is not None:
            parts[DESIRED][new.steps] = new.goal
        return {name: self._tensor(part) for name, part in parts.items()}

    def _tensor(self, array: Array) -> Tensor:
        return on_device(array, self._state.device)
