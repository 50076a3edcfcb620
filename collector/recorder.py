"""Notes steps down as they finish, in any order, and packs them into a fragment."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from muster.core.data.agents import GroupFragments
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import End, Fragment, concatenate


class _Half(NamedTuple):
    """One row per step."""

    columns: Arrays
    observation: Arrays
    record: Arrays

    def take(self, rows: Array) -> "_Half":
        return _Half(*({name: column[rows] for name, column in table.items()} for table in self))


def _join(halves: list[_Half]) -> _Half:
    return _Half(*map(concatenate, zip(*halves, strict=True)))


class Recorder:
    """A step is noted in two halves, its action and its result, which a ticket joins.

    Both are only appended to lists. All indexing waits for `pack`, where it is done once for many steps.
    """

    def __init__(self, version: int, max_length: int | None) -> None:
        """With a `max_length`, longer pieces are cut, so that each sequence has its own stored memory."""
        self._version, self._max_length = version, max_length
        self._actions: list[_Half] = []
        self._results: list[_Half] = []
        self._tallies: dict[str, tuple[float, int]] = {}

    def add_actions(self, observation: Arrays, record: Arrays, **columns: Array) -> None:
        """The columns are ticket, action and memory. Tickets rise from one step to the next."""
        self._actions.append(_Half(columns, observation, record))

    def add_results(self, observation: Arrays, **columns: Array) -> None:
        """The columns are ticket, stream, step, reward, terminated and truncated, and may include version."""
        self._results.append(_Half(columns, observation, {}))

    def tally(self, name: str, values: Array) -> None:
        total, count = self._tallies.get(name, (0.0, 0))
        self._tallies[name] = (total + float(values.sum()), count + len(values))

    def tally_info(self, keys: Sequence[str], numbers: Array) -> None:
        for key, column in zip(keys, numbers.T, strict=False):
            self.tally(f"info/{key}", column[np.isfinite(column)])

    def tally_episodes(self, returns: Array, lengths: Array, finals: Iterable[tuple[str, Array]]) -> None:
        for name, values in (("episode_return", returns), ("episode_length", lengths), *finals):
            self.tally(name, values)

    def take_tallies(self) -> dict[str, tuple[float, int]]:
        tallies, self._tallies = self._tallies, {}
        return tallies

    def pack(self) -> Fragment | GroupFragments | None:
        """The steps that have their results. Actions that have none yet stay for the next call."""
        if not self._results:
            return None
        actions, results = _join(self._actions), _join(self._results)
        results = results.take(np.lexsort((results.columns["step"], results.columns["stream"])))
        order = np.searchsorted(actions.columns["ticket"], results.columns["ticket"])
        self._actions = [actions.take(np.delete(np.arange(len(actions.columns["ticket"])), order))]
        self._results = []
        return self._cut_into_pieces(actions.take(order), results)

    def _cut_into_pieces(self, actions: _Half, results: _Half) -> Fragment:
        steps, count = results.columns, len(results.columns["step"])
        end = np.select([steps["terminated"], steps["truncated"]], [End.TERMINATED, End.TRUNCATED], End.CUT)

        is_first = np.ones(count, bool)
        is_first[1:] = (end[:-1] != End.CUT) | (np.diff(steps["stream"]) != 0) | (np.diff(steps["step"]) != 1)
        if (version := steps.get("version")) is not None:
            is_first[1:] |= np.diff(version) != 0
        if self._max_length is not None:
            index = np.arange(count)
            is_first = (index - np.maximum.accumulate(index * is_first)) % self._max_length == 0
        first = np.flatnonzero(is_first)
        last = np.append(first[1:], count) - 1

        return Fragment(
            observation={
                name: np.insert(part, last + 1, results.observation[name][last], axis=0)
                for name, part in actions.observation.items()
            },
            action=actions.columns["action"],
            reward=steps["reward"].astype(np.float32),
            record=actions.record,
            length=last + 1 - first,
            end=end[last].astype(np.int8),
            stream=steps["stream"][first],
            first_step=steps["step"][first],
            version=np.full(len(first), self._version) if version is None else version[first],
            memory=actions.columns["memory"][first],
        )


class OpenSteps:
    """Steps that wait for their outcome, which may come during a later task. A row is an agent of an env."""

    def __init__(self, rows: int) -> None:
        self.numbers = np.zeros(rows, np.int64)
        """Each row's count of steps. An env's reset leaves a gap, so that no learner joins steps across it."""
        self._tables: tuple[Arrays, ...] = ({}, {}, {})

    def put(self, rows: Array, *tables: Arrays) -> None:
        for stored, table in zip(self._tables, tables, strict=True):
            for name, column in table.items():
                if name not in stored:
                    stored[name] = np.zeros((len(self.numbers), *column.shape[1:]), column.dtype)
                stored[name][rows] = column
        self.numbers[rows] += 1

    def take(self, rows: Array) -> list[Arrays]:
        return [{name: column[rows] for name, column in table.items()} for table in self._tables]
