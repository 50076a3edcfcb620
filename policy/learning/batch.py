"""The new steps of one learn task, as learn mode sees them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from muster.core.data.archive import Array
from muster.core.data.fragment import End, Fragment, ranges
from muster.core.data.spaces import MASK
from muster.core.system.errors import ConfigError
from muster.policy.learning import data_parallel
from muster.policy.state import SharedState
from muster.policy.tensors import Inputs, Tensors, on_device, to_arrays

PART_BYTES = 2**23
"""Observations are normalized, and counted in the statistics, in parts of about this size."""
_CHUNK_ROWS, _CHUNK_BYTES = 4096, 2**20


class Batch:
    """A lesson's steps as tensors on the learner's device. They lie end to end, each env's in order."""

    def __init__(self, fragment: Fragment, state: SharedState, *, has_overrun: bool = False) -> None:
        """`has_overrun` says that batches differ in size by part of a vector env's call.

        Each shape of minibatch needs a tape of its own, so they are then filled to a round size with repeated steps.
        """
        self._has_overrun = has_overrun
        self.fragment = fragment
        self.steps = fragment.steps
        self._state = state
        self.action = self._tensor(fragment.action)
        self._reward = self._tensor(fragment.reward)
        self.record = {name: self._tensor(column) for name, column in fragment.record.items()}
        self.stored = {name: self._tensor(part) for name, part in fragment.observation.items()}
        """Every observation, before normalization."""

    @property
    def reward(self) -> Tensor:
        """[steps], scaled and clipped as the config says. A new one also reaches a replay that takes the batch."""
        return self._reward

    @reward.setter
    def reward(self, reward: Tensor) -> None:
        if reward.shape != (self.steps,):
            raise ConfigError(f"policy: batch.reward must have the shape ({self.steps},), not {tuple(reward.shape)}.")
        self._reward = reward.detach().float()
        self.fragment = replace(self.fragment, reward=to_arrays(self._reward))

    @cached_property
    def info(self) -> Tensors:
        """[steps] for each of `env.info_keys`, and NaN where a step lacks it."""
        columns = dict.fromkeys(self._state.context.info_keys, np.full(self.steps, np.nan)) | self.fragment.info
        return {key: self._tensor(column.astype(np.float32)) for key, column in columns.items()}

    @cached_property
    def terminated(self) -> Tensor:
        return self._tensor(self.fragment.terminated)

    @cached_property
    def continues(self) -> Tensor:
        """[steps]: whether the following step is the next one of the same episode."""
        return self._tensor(self.fragment.continues)

    @cached_property
    def rows(self) -> Tensor:
        """[steps]: the row of `inputs` that each step acted on. It led to the row after that."""
        return self._tensor(self.fragment.rows)

    @cached_property
    def inputs(self) -> Inputs:
        """Every observation, those that end a piece included: a network gives one output row for each."""
        if not self._is_recurrent:
            return self._flat
        return self._sequences(np.arange(len(self.fragment.length)), extra_rows=1)

    @cached_property
    def action_by_row(self) -> Tensor:
        """The action taken at each row of `inputs`, and zero at the rows that end a piece."""
        rows = self.steps + len(self.fragment.length)
        return self.action.new_zeros(rows, *self.action.shape[1:]).index_copy_(0, self.rows, self.action)

    def minibatches(self, size: float, **columns: Tensor) -> Iterator[tuple[Inputs, Tensors]]:
        """Yield one shuffled pass over the steps, in parts of about `size`, with their rows of the [steps] columns.

        With several learners, each gets its own part of every minibatch.
        """
        count = max(1, round(self.steps / size))
        return self._shuffled_pieces(count, columns) if self._is_recurrent else self._shuffled_steps(count, columns)

    def chunks(self, size: int) -> Iterator[tuple[Inputs, slice]]:
        """Yield `inputs` in parts, each with its rows, so that a pass needs the memory of a minibatch of `size`.

        Small observations come in larger parts, for speed.
        """
        rows, flat = self.steps + len(self.fragment.length), self._flat
        row_bytes = sum(part[:1].nbytes for part in self.fragment.observation.values())
        size = max(size, min(_CHUNK_ROWS, _CHUNK_BYTES // max(1, row_bytes)))
        if self._is_recurrent:
            first = np.append(self.fragment.first_rows, rows)
            for pieces in np.split(np.arange(len(first) - 1), np.flatnonzero(np.diff(first[:-1] // size)) + 1):
                yield self._sequences(pieces, extra_rows=1), slice(first[pieces[0]], first[pieces[-1] + 1])
            return
        for own in (slice(start, start + size) for start in range(0, rows, size)):
            observation = {name: part[own] for name, part in flat.observation.items()}
            yield Inputs(observation, flat.memory, None if flat.mask is None else flat.mask[own]), own

    def own_part(self) -> "Batch":
        """Return this learner's pieces, for an algorithm that takes one gradient step on the whole batch."""
        pieces = np.arange(len(self.fragment.length))
        own = pieces[data_parallel.own_part(self.fragment.length)]
        return self if len(own) == len(pieces) else Batch(self.fragment.select(own), self._state)

    @torch.no_grad()
    def memories(self, remember: Callable[[Inputs], Tensor], size: int) -> Array:
        """Return the memory [pieces, size] before each piece, from zeros at each episode's start.

        For whole episodes that were `cut`. `remember` gives a network's memory after some inputs.
        """
        fragment = self.fragment
        memory, pieces = np.zeros((len(fragment.length), size), np.float32), np.flatnonzero(fragment.first_step == 0)
        while len(pieces := pieces[fragment.end[pieces] == End.CUT]):
            inputs = self._sequences(pieces, 0)._replace(memory=self._tensor(memory[pieces]))
            memory[pieces + 1] = to_arrays(remember(inputs))
            pieces = pieces + 1
        return memory

    def _shuffled_steps(self, count: int, columns: Tensors) -> Iterator[tuple[Inputs, Tensors]]:
        permutation = np.random.permutation(self.steps)
        if self._has_overrun:
            unit = count << max(0, (self.steps // count).bit_length() - 8)
            permutation = np.resize(permutation, math.ceil(self.steps / unit) * unit)
        shuffle = self._tensor(permutation)
        flat, rows = self._flat, self.rows.index_select(0, shuffle)
        shuffled = {name: column.index_select(0, shuffle).tensor_split(count) for name, column in columns.items()}
        for index, chosen in enumerate(rows.tensor_split(count)):
            minibatch = {name: parts[index] for name, parts in shuffled.items()}
            if data_parallel.count() > 1:
                own = data_parallel.own_part(np.ones(len(chosen), np.int64))
                chosen, minibatch = chosen[own], {name: column[own] for name, column in minibatch.items()}
            observation = {name: part.index_select(0, chosen) for name, part in flat.observation.items()}
            yield Inputs(observation, flat.memory, None if flat.mask is None else flat.mask[chosen]), minibatch

    def _shuffled_pieces(self, count: int, columns: Tensors) -> Iterator[tuple[Inputs, Tensors]]:
        length, starts = self.fragment.length, self.fragment.starts
        shuffle = np.random.permutation(len(length))
        minibatch = (np.cumsum(length[shuffle]) - 1) * count // self.steps
        for pieces in np.split(shuffle, np.flatnonzero(np.diff(minibatch)) + 1):
            own = pieces[data_parallel.own_part(length[pieces])]
            steps = self._tensor(ranges(starts[own], length[own]))
            yield self._sequences(own, extra_rows=0), {name: column[steps] for name, column in columns.items()}

    def _sequences(self, pieces: Array, extra_rows: int) -> Inputs:
        """Return pieces side by side, the shorter ones padded with their last row. Outputs come piece by piece."""
        flat, first = self._flat, self.fragment.first_rows[pieces]
        length = self.fragment.length[pieces] + extra_rows
        time = np.arange(length.max())[:, None]
        rows = self._tensor((first + np.minimum(time, length - 1)).ravel())
        piece, step = np.nonzero((time < length).T)
        return Inputs(
            observation={name: part[rows] for name, part in flat.observation.items()},
            memory=self._tensor(self.fragment.memory[pieces]),
            mask=None if flat.mask is None else flat.mask[self._tensor(first[piece] + step)],
            keep=self._tensor(step * len(pieces) + piece),
        )

    @cached_property
    def _flat(self) -> Inputs:
        """All observations as flat rows. Normalizing works in float64, so a large batch is done in parts."""
        state, stored, memory = self._state, self.stored, torch.zeros(0, 0)
        size = sum(part.nbytes for part in stored.values())
        if state.observation_normalizer is None or size <= PART_BYTES:
            return state.inputs(stored, memory)
        rows = self.steps + len(self.fragment.length)
        stride, normalized = max(1, rows * PART_BYTES // size), Tensors()
        for own in (slice(start, start + stride) for start in range(0, rows, stride)):
            given = {name: part[own] for name, part in stored.items()}
            for name, part in state.inputs(given, memory).observation.items():
                if part is not given[name]:
                    if name not in normalized:
                        normalized[name] = part.new_empty(stored[name].shape)
                    normalized[name][own] = part
        observation = {name: part for name, part in stored.items() if name != MASK} | normalized
        return Inputs(observation, memory, stored.get(MASK))

    @property
    def _is_recurrent(self) -> bool:
        return bool(self.fragment.memory.shape[1])

    def _tensor(self, array: Array) -> Tensor:
        return on_device(array, self._state.device)
