"""Records one group's steps as they finish, in any order, and packs them into fragments."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import End, Fragment, concatenate, ends_of


class _Half(NamedTuple):
    """The actions or the results of some steps, with a row for each."""

    columns: Arrays
    observation: Arrays
    record: Arrays

    def take(self, rows: Array) -> "_Half":
        return _Half(*({name: column.take(rows, 0) for name, column in table.items()} for table in self))


def _join(halves: list[_Half]) -> _Half:
    return _Half(*map(concatenate, zip(*halves, strict=True)))


class Recorder:
    """Records each step in two halves, its action and its result, which have the same ticket number.

    Both are only appended to lists. All indexing waits for `pack`, where it is done once for many steps.
    """

    def __init__(self, version: int, max_length: int | None, info_keys: Sequence[str] = ()) -> None:
        """Start empty. Pieces longer than `max_length` will be cut, so that each has its own stored memory."""
        self._max_length, self._info_keys = max_length, info_keys
        self._versions, self._first_tickets = [version], [0]
        self._next_ticket = 0
        self._actions: list[_Half] = []
        self._results: defaultdict[int | None, list[_Half]] = defaultdict(list)

    def set_version(self, version: int) -> None:
        """Say which version chooses the actions from here on."""
        if version != self._versions[-1]:
            self._versions.append(version)
            self._first_tickets.append(self._next_ticket)

    def add_actions(self, observation: Arrays, record: Arrays, **columns: Array) -> None:
        """Record actions. The columns are ticket, action and memory. Tickets rise from one step to the next."""
        self._actions.append(_Half(columns, observation, record))
        self._next_ticket = int(columns["ticket"][-1]) + 1

    def add_results(self, observation: Arrays, task: int | None = None, **columns: Array) -> None:
        """Record results for a task, or with None for whichever task is packed next.

        The columns are ticket, stream, step, reward, terminated, truncated and, where a run has them, info and failed.
        """
        self._results[task].append(_Half(columns, observation, {}))

    def forget_results(self) -> None:
        self._results.clear()

    def pack(self, task: int | None = None, open_tickets: Array | None = None) -> Fragment | None:
        """Take out the steps whose results belong to this task.

        Of the actions that have no result yet, it keeps those with `open_tickets`, or by default all.
        """
        halves = self._results.pop(task, []) + self._results.pop(None, [])
        if not halves:
            return None
        actions, results = _join(self._actions), _join(halves)
        results = results.take(np.lexsort((results.columns["step"], results.columns["stream"])))
        tickets = actions.columns["ticket"]
        places = np.searchsorted(tickets, results.columns["ticket"])
        fragment = self._cut_into_pieces(actions.take(places), results)

        kept = np.delete(np.arange(len(tickets)), places)
        if open_tickets is not None and len(kept):
            of_other_tasks = [half.columns["ticket"] for own in self._results.values() for half in own]
            kept = kept[np.isin(tickets[kept], np.concatenate([open_tickets, *of_other_tasks]))]
        self._actions = [actions.take(kept)]
        oldest = np.searchsorted(self._first_tickets, tickets[kept[0]], side="right") - 1 if len(kept) else -1
        self._versions, self._first_tickets = self._versions[oldest:], self._first_tickets[oldest:]
        return fragment

    def _cut_into_pieces(self, actions: _Half, results: _Half) -> Fragment:
        steps, count = results.columns, len(results.columns["step"])
        version = np.array(self._versions)[np.searchsorted(self._first_tickets, steps["ticket"], side="right") - 1]
        end = ends_of(steps.get("failed", False), steps["terminated"], steps["truncated"])
        is_first = np.ones(count, bool)
        is_first[1:] = (end[:-1] != End.CUT.value) | (np.diff(steps["stream"]) != 0) | (np.diff(steps["step"]) != 1)
        is_first[1:] |= version[1:] != version[:-1]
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
            reward=steps["reward"],
            record=actions.record,
            length=last + 1 - first,
            end=end[last].astype(np.int8),
            stream=steps["stream"][first],
            first_step=steps["step"][first],
            version=version[first],
            memory=actions.columns["memory"][first],
            info={key: steps["info"][:, at] for at, key in enumerate(self._info_keys)},
        )
