"""Notes steps down as they finish, in any order, and packs them into a fragment."""

from collections import defaultdict

import numpy as np

from muster.core.archive import Array, Arrays
from muster.core.fragment import End, Fragment, concatenate


class Recorder:
    def __init__(self, version: int, max_length: int | None) -> None:
        """With a `max_length`, longer pieces are cut, so that each sequence has its own stored memory."""
        self._version, self._max_length = version, max_length
        self._columns: list[Arrays] = []
        self._records: list[Arrays] = []
        self._before: list[Arrays] = []
        self._after: list[Arrays] = []
        self.tallies: defaultdict[str, tuple[float, int]] = defaultdict(lambda: (0.0, 0))

    def add(self, before: Arrays, after: Arrays, record: Arrays, **columns: Array) -> None:
        """A row per step. The columns are stream, step, action, reward, terminated, truncated and memory."""
        self._before.append(before)
        self._after.append(after)
        self._records.append(record)
        self._columns.append(columns)

    def tally(self, name: str, values: Array) -> None:
        total, count = self.tallies[name]
        self.tallies[name] = (total + float(values.sum()), count + len(values))

    def pack(self) -> Fragment | None:
        if not self._columns:
            return None
        unordered = concatenate(self._columns)
        order = np.lexsort((unordered["step"], unordered["stream"]))
        memory = unordered.pop("memory")
        steps = {name: column[order] for name, column in unordered.items()}
        end = np.select([steps["terminated"], steps["truncated"]], [End.TERMINATED, End.TRUNCATED], End.CUT)

        is_first = np.ones(len(order), bool)
        is_first[1:] = (end[:-1] != End.CUT) | (np.diff(steps["stream"]) != 0) | (np.diff(steps["step"]) != 1)
        if self._max_length is not None:
            index = np.arange(len(order))
            is_first = (index - np.maximum.accumulate(index * is_first)) % self._max_length == 0
        first = np.flatnonzero(is_first)
        last = np.append(first[1:], len(order)) - 1

        before, after = concatenate(self._before), concatenate(self._after)
        return Fragment(
            observation={
                name: np.insert(part[order], last + 1, after[name][order[last]], axis=0)
                for name, part in before.items()
            },
            action=steps["action"],
            reward=steps["reward"].astype(np.float32),
            record={name: column[order] for name, column in concatenate(self._records).items()},
            length=last + 1 - first,
            end=end[last].astype(np.int8),
            stream=steps["stream"][first],
            first_step=steps["step"][first],
            version=np.full(len(first), self._version),
            memory=memory[order[first]],
        )
