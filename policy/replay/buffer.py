"""Experience replay: a ring stores the steps, a sampler draws windows of them, and transforms make those a `Sample`.

The transforms are hindsight, the penalty for costs, n-step returns, and a share of demonstrations, in that order.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import MASK, Spaces
from muster.core.protocol.messages import Command
from muster.policy.learning import data_parallel
from muster.policy.learning.batch import Batch
from muster.policy.learning.maths import n_step_sums
from muster.policy.learning.penalty import penalized
from muster.policy.replay.hindsight import Hindsight
from muster.policy.replay.ring import Ring
from muster.policy.replay.rounds import ReplaySettings
from muster.policy.replay.sampler import Sampler, Windows
from muster.policy.replay.survey import Survey
from muster.policy.state import SharedState
from muster.policy.tape import afterwards
from muster.policy.tensors import Inputs, Tensors, on_device, to_arrays

_DRAW_BYTES = 2**21
_SURVEYED, _LONGEST_WINDOW = 64, 1000

_Index = tuple[Array, Array]
"""The time and the window of some rows of `Windows`."""


class Sample(NamedTuple):
    """Steps to learn from. Each tensor is [steps, ...], and a network gives one output per step for either inputs."""

    inputs: Inputs
    action: Tensor
    reward: Tensor
    """The discounted sum of up to `n_step` rewards."""
    discount: Tensor
    """The factor on the value of `next_inputs`: zero after termination."""
    next_inputs: Inputs
    weight: Tensor
    """The importance weight of a prioritized draw."""
    record: Tensors
    """What collect mode recorded with each step. Zeros for a demonstration, or a step of `policy.experience`."""
    info: Tensors
    """Each step's own `env.info_keys`, and NaN where it lacks one."""

    @property
    def both_inputs(self) -> Inputs:
        """`inputs` and then `next_inputs` as one batch, without their masks. It gives two outputs for each step."""
        now, then = self.inputs, self.next_inputs
        if now.keep is not None and then.keep is not None:  # they are rows of the same sequences
            return Inputs(now.observation, now.memory, keep=torch.cat([now.keep, then.keep]))
        return Inputs(_join(now.observation, then.observation), now.memory)


class Replay:
    """Stores steps and draws samples, with NumPy's global generator, which is seeded for each learn task."""

    def __init__(self, settings: ReplaySettings, spaces: Spaces, state: SharedState) -> None:
        own, burn_in = settings.learn.replay, settings.learn.burn_in
        parts, is_recurrent = spaces.stored | spaces.privileged, settings.sequence_length is not None
        self._settings, self._state, self._burn_in = settings, state, burn_in
        self._span = burn_in + (settings.sequence_length or 1)
        self._ring = Ring(own.size, parts, is_recurrent=is_recurrent)
        self._sampler = Sampler(self._ring, own, is_recurrent=is_recurrent, burn_in=burn_in)
        self._hindsight = own.hindsight and Hindsight(settings, own.hindsight, spaces, state)
        self._step_bytes = 256 + sum(4 * space.size for space in parts.values())  # with a draw's own indices
        self._starts = self._steps_each = np.zeros(0, np.int64)
        """Where the latest sample's replayed windows start, and how many steps each gave."""
        self._demonstrations: tuple[Ring, Array] | None = None
        if settings.demonstrations is not None:
            episodes = state.context.dataset(settings.demonstrations)
            self._demonstrations = Ring.holding(episodes), episodes.rows
            if self._hindsight:
                self._hindsight.note_ends(episodes.reward, episodes.terminated)
        state.context.replays.append(self)

    def add(self, batch: Batch | None) -> None:
        """Store a lesson's new steps, if it has any."""
        if batch is not None:
            self._sampler.add(self._ring.add(batch.fragment))

    def take_in(self, episodes: Fragment) -> None:
        """Store whole episodes of `policy.experience`. The replay grows if they would replace earlier ones."""
        self._grow(self._ring.written + self._ring.rows_for(episodes))
        self._sampler.add(self._ring.add(episodes))

    @property
    def outgrown_size(self) -> int:
        """The replay's size if that is above `learn.replay.size`, or else 0."""
        return self._ring.size if self._ring.size > self._settings.learn.replay.size else 0

    def samples(self, command: Command) -> Iterator[Sample]:
        """Yield a sample for each update of the round. Plain transitions are drawn for many updates at once."""
        left, size = self._state.context.updates_due(command), self._settings.learn.batch_size
        is_plain = self._sampler.is_plain and not (self._demonstrations or self._hindsight)
        at_once = max(1, _DRAW_BYTES // (size * self._step_bytes)) if is_plain and data_parallel.count() == 1 else 1
        while left:
            count = min(left, at_once)
            sample = self.sample(command, count)
            yield from [sample] if count == 1 else _split(sample, size)
            left -= count

    def sample(self, command: Command, minibatches: int = 1) -> Sample:
        """Draw a sample. With several learners, all draw the same one and each gets its own part."""
        learn = self._settings.learn
        size = minibatches * max(1, learn.batch_size // (self._span - self._burn_in))
        shown = round(learn.replay.demonstration_share * size) if self._demonstrations else 0
        self._starts, weight = self._sampler.draw(size - shown, command["importance_exponent"])
        windows = self._windows(self._ring, self._starts)
        is_trained = windows.is_step[: self._span].copy()
        if self._burn_in:  # the memory at an episode's start cannot be stale
            is_trained[: self._burn_in] &= self._ring.is_first_step(self._starts)
        self._steps_each = is_trained.sum(0)

        is_own = np.zeros(size, bool)
        is_own[data_parallel.own_part(np.concatenate([self._steps_each, np.ones(shown, np.int64)]))] = True
        sample = self._n_step(windows, is_trained & is_own[: size - shown], weight)
        if self._demonstrations is None:
            return sample
        ring, rows = self._demonstrations  # they are drawn evenly, so their weights are 1
        windows = self._windows(ring, np.random.choice(rows, shown))
        joined: Sample = _join(sample, self._n_step(windows, is_own[None, size - shown :], np.ones(shown, np.float32)))
        return joined

    def survey(self) -> Survey:
        """Draw windows of three times the discount's horizon, also of demonstrations. All learners get the same."""
        gamma = self._settings.gamma
        steps = math.ceil(3 / max(1 - gamma, 3 / _LONGEST_WINDOW))
        drawn = [(self._ring, self._sampler.draw(_SURVEYED, 0)[0])]
        if self._demonstrations is not None:
            ring, rows = self._demonstrations
            drawn.append((ring, np.random.choice(rows, _SURVEYED)))
        return Survey([self._windows(ring, starts, steps) for ring, starts in drawn], gamma)

    @afterwards
    def reprioritize(self, errors: Tensor) -> None:
        """Set priorities from the errors [steps] of the latest sample."""
        if self._settings.learn.replay.prioritized:
            window = np.repeat(np.arange(len(self._starts)), self._steps_each)
            sizes = to_arrays(data_parallel.joined(errors).abs())[: len(window)]
            self._sampler.reprioritize(self._starts, window, np.nan_to_num(sizes, posinf=0))

    def state_dict(self) -> dict[str, Any]:
        priorities = self._sampler.tree.weights[: self._ring.filled]
        state = {"ring": self._ring.state_dict(), "priorities": priorities, "top_priority": self._sampler.top_priority}
        return state | ({"best_rewards": self._hindsight.best_rewards} if self._hindsight else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        priorities, size = np.asarray(state["priorities"]), self._settings.learn.replay.size
        former_size = len(priorities) if state["ring"]["written"] > len(priorities) else size  # older ones lack it
        self._ring.load_state_dict({"size": former_size} | state["ring"])
        self._sampler.restore(priorities[: self._ring.filled])
        self._grow(size)
        self._sampler.top_priority = state["top_priority"]
        if self._hindsight and "best_rewards" in state:
            self._hindsight.best_rewards = np.asarray(state["best_rewards"])

    @property
    def _target_steps(self) -> int:
        """`learn.n_step` or its default. Longer targets are noisier, but carry the cost of an end back sooner."""
        return self._settings.learn.n_step or (3 if self._ring.columns["terminal"].any() else 1)

    def _grow(self, size: int) -> None:
        if size > self._ring.size:
            self._sampler.restore(self._sampler.tree.weights[self._ring.grow(size)])

    def _windows(self, ring: Ring, starts: Array, steps: int | None = None) -> Windows:
        windows = Windows.at(ring, starts, steps or self._span + self._target_steps - 1)
        if self._hindsight:
            windows = self._hindsight.relabel(windows)
        places = windows.places[:-1]
        reward = penalized(windows.reward, lambda key: ring.info(key, places), self._state.context.prices)
        return windows._replace(reward=reward)

    def _n_step(self, windows: Windows, is_wanted: Array, weight: Array) -> Sample:
        """Return the n-step transitions that begin at the wanted [time, windows] steps, window by window."""
        gamma, ring = self._settings.gamma, windows.ring
        reward, count = n_step_sums(windows.reward, windows.is_step, gamma, self._target_steps)
        window, time = np.nonzero(is_wanted.T)
        now, steps = (time, window), count[time, window]
        then, places = (time + steps, window), windows.places[now]
        if self._settings.sequence_length is None:
            inputs, next_inputs = self._single_inputs(windows, now), self._single_inputs(windows, then)
        else:
            inputs, next_inputs = self._sequence_inputs(windows, now, then)
        return Sample(
            inputs=inputs,
            action=self._tensor(ring.columns["action"][places]),
            reward=self._tensor(reward[now]),
            discount=self._tensor((gamma**steps * ~windows.terminal[then]).astype(np.float32)),
            next_inputs=next_inputs,
            weight=self._tensor(weight[window]),
            record=self._tensors(ring.named("record", places)),
            info={key: self._tensor(ring.info(key, places)) for key in self._state.context.info_keys},
        )

    def _single_inputs(self, windows: Windows, index: _Index) -> Inputs:
        parts = windows.ring.observations(windows.places[index])
        parts |= {name: part[index] for name, part in windows.replaced.items()}
        return self._state.inputs(self._tensors(parts), self._tensor(np.zeros((len(index[0]), 0), np.float32)))

    def _sequence_inputs(self, windows: Windows, *wanted: _Index) -> list[Inputs]:
        """Return inputs for each index: whole windows from their stored memories, with outputs for just its rows."""
        first, last = wanted[0][1][[0, -1]]  # the other windows are other learners'
        places = windows.places[:, first : last + 1]
        stored = self._tensors(windows.ring.observations(places.ravel()))
        whole = self._state.inputs(stored, self._tensor(windows.ring.columns["memory"][places[0]]))
        keeps = [self._tensor(time * places.shape[1] + window - first) for time, window in wanted]
        return [whole._replace(keep=keep, mask=stored[MASK][keep] if MASK in stored else None) for keep in keeps]

    def _tensors(self, arrays: Arrays) -> Tensors:
        return {name: self._tensor(array) for name, array in arrays.items()}

    def _tensor(self, array: Array) -> Tensor:
        return on_device(array, self._state.device)


def _split(value: Any, size: int) -> Iterable[Any]:
    """Split a sample of transitions, or one of its fields, into parts of this many steps."""
    if isinstance(value, Tensor):
        return torch.split(value, size)
    if not value:
        return repeat(value)
    if isinstance(value, dict):
        parts = zip(*(_split(column, size) for column in value.values()), strict=True)
        return (dict(zip(value, columns, strict=True)) for columns in parts)
    return map(type(value), *(_split(field, size) for field in value))


def _join(first: Any, second: Any) -> Any:
    """Join two samples of transitions, or a field of each. Records that the second lacks are zeros."""
    if isinstance(first, Sample):
        zeros = {name: each.new_zeros(len(second.action), *each.shape[1:]) for name, each in first.record.items()}
        second = second._replace(record=zeros | second.record)
    if isinstance(first, Tensor):
        return torch.cat([first, second])
    if isinstance(first, dict):
        return {name: _join(column, second[name]) for name, column in first.items()}
    return None if first is None else type(first)(*map(_join, first, second))
