"""The storage of a replay: the latest steps in preallocated arrays, with each observation stored once."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from muster.core.data.archive import Array, Arrays, Segment
from muster.core.data.fragment import End, Fragment, ranges
from muster.core.data.spaces import Space

NONE = -1
_LOST = -(2**62)
"""Stands for a row that was written over before the ring grew."""
_SEGMENT_BYTES = 2**21


class Ring:
    """A circular store of rows. A row is an observation, and the step that was taken from it if there was one.

    Rows are numbered for ever, and row n lies at n modulo the size. Each links to the next and the previous
    row of its episode, however their fragments were interleaved. A part that is a stack of frames keeps
    only its newest frame, and is put together again along the links.

    The columns are open: whatever a fragment has for each step gets one, named as in `record/log_prob`.
    """

    def __init__(self, size: int, parts: dict[str, Space], *, is_recurrent: bool = False) -> None:
        """Make an empty ring. With `is_recurrent`, a sample can start only at a row that has a stored memory."""
        self.size, self._is_recurrent = size, is_recurrent
        self.columns: Arrays = {}
        self._frames = {name: space.frames for name, space in parts.items()}
        self._history = max(self._frames.values(), default=1) - 1
        self.written = 0
        self._tails: dict[int, list[int]] = {}
        """For each stream that was cut: its next step's number, and the row that has that observation."""
        self._changed_at: dict[int, int] = {}
        """For each segment of the arrays, a stamp that rises whenever it changes."""

    @property
    def filled(self) -> int:
        return min(self.written, self.size)

    @property
    def oldest(self) -> int:
        """The number of the oldest row that is still held."""
        return self.written - self.filled

    @classmethod
    def holding(cls, episodes: Fragment) -> "Ring":
        """Return a full ring of whole episodes, which shares their observations and does not copy them."""
        ring = cls(episodes.steps + len(episodes.length), {})
        ring.add(replace(episodes, observation={}))
        ring._frames = dict.fromkeys(episodes.observation, 1)
        ring.columns |= {f"observation/{name}": part for name, part in episodes.observation.items()}
        return ring

    def add(self, fragment: Fragment) -> Array:
        """Store the steps. Return the places that changed."""
        per_step = {"action": fragment.action, "reward": fragment.reward}
        per_step |= {f"record/{name}": column for name, column in fragment.record.items()}
        per_step |= {f"info/{key}": column.astype(np.float32) for key, column in fragment.info.items()}
        if not per_step.keys() <= self.columns.keys():
            self._allocate(self._examples(fragment) | per_step)
        older, first, tails = self._find_rows(fragment)
        counts = older + fragment.length + 1
        piece, time = np.repeat(np.arange(len(counts)), counts), ranges(-older, counts)
        rows, heads = first[piece] + time, np.cumsum(counts) - counts
        joins = tails != NONE  # their first observations are stored already, as the last of the piece before
        rows[heads[joins]] = tails[joins]
        places: Array = rows % self.size
        columns = self.columns
        is_last = time == fragment.length[piece]
        is_step = (time >= 0) & ~is_last

        # Each column is written once and in order, so where two rows have one place, the later stays.
        observed = fragment.first_rows[piece] + np.maximum(time, 0)
        for name, part in fragment.observation.items():
            newest = self._frames[name] - 1
            frame = (time + newest).clip(0, newest) if newest else ...
            columns[f"observation/{name}"][places] = part[observed, frame]
        previous, is_new = np.append(NONE, rows[:-1]), np.ones(len(rows), bool)
        previous[heads], is_new[heads] = NONE, ~joins
        columns["previous"][places[is_new]] = previous[is_new]
        columns["next"][places] = np.where(is_step, np.append(rows[1:], NONE), NONE)
        columns["can_start"][places] = time == 0 if self._is_recurrent and fragment.memory.shape[1] else is_step
        columns["terminal"][places] = is_last & (fragment.end == End.TERMINATED.value)[piece]
        columns["memory"][places[time == 0]] = fragment.memory
        for name, column in per_step.items():
            columns[name][places[is_step]] = column
        for name in columns.keys() - per_step.keys():
            if name.startswith("info/"):
                columns[name][places] = np.nan

        self._tails = {stream: tail for stream, tail in self._tails.items() if self._holds(tail[1])}
        self._stamp(sorted(set((places // self._segment_rows).tolist())))
        return places

    def rows_for(self, fragment: Fragment) -> int:
        """Return the most rows that whole episodes take, however they are cut into pieces."""
        firsts = fragment.first_rows[fragment.first_step == 0].tolist()
        older = sum(not self._is_filled_with_newest(fragment.observation, row) for row in firsts)
        return fragment.steps + len(firsts) + older * self._history

    def grow(self, size: int) -> Array:
        """Make room for this many rows. Return the former place of each filled one, as the oldest now comes first."""
        lost = self.oldest
        former = np.arange(lost, self.written) % self.size
        for name, column in self.columns.items():
            if lost:
                column[:] = np.roll(column, -lost, axis=0)
            if lost and name in ("next", "previous"):
                column[:] = np.where(column == NONE, NONE, np.where(column < lost, _LOST, column - lost))
            column.resize((size, *column.shape[1:]), refcheck=False)  # in place, as a copy may not fit in memory
        self._tails = {stream: [step, row - lost] for stream, (step, row) in self._tails.items()}
        self.size, self.written = size, self.written - lost
        if lost:
            self._stamp(list(self._changed_at))
        return former

    def follow(self, starts: Array, steps: int) -> Array:
        """Return the places [steps + 1, starts] along each episode. The last is repeated once there are no more."""
        chain = [starts]
        for _ in range(steps):
            following = self.columns["next"][chain[-1]]
            chain.append(np.where(following == NONE, chain[-1], following % self.size))
        return np.stack(chain)

    def starts_for(self, places: Array, burn_in: int) -> Array:
        """Return where samples must begin to learn from the steps at these places.

        That is at the last stored memory that lies `burn_in` steps or more before a step, or else at its first step.
        """
        places = places[self.columns["next"][places] != NONE]
        for _ in range(burn_in):
            places = np.unique(self._step_back(places))
        while not (is_start := self.columns["can_start"][places]).all():
            places = np.union1d(places[is_start], self._step_back(places[~is_start]))
        return places

    def is_first_step(self, places: Array) -> Array:
        """Return whether each place begins an episode, or follows a gap in its stream."""
        previous = self.columns["previous"][places]
        return np.asarray(
            (previous == NONE) | (self._holds(previous) & (self.columns["next"][previous % self.size] == NONE))
        )

    def has_history(self, places: Array) -> Array:
        """Return False for each place where an older frame of its stack has been written over."""
        is_whole = np.ones(len(places), bool)
        for _ in range(self._history):
            previous = self.columns["previous"][places]
            is_whole &= (previous == NONE) | self._holds(previous)
            places = np.where(previous == NONE, places, previous % self.size)
        return is_whole

    def observations(self, places: Array) -> Arrays:
        past = [places]
        for _ in range(self._history):  # at an episode's start, its first frame fills the stack
            previous = self.columns["previous"][past[0]]
            past.insert(0, np.where(previous == NONE, past[0], previous % self.size))
        return {
            name: self.columns[f"observation/{name}"].take(places if frames == 1 else np.stack(past[-frames:], 1), 0)
            for name, frames in self._frames.items()
        }

    def named(self, kind: str, places: Array) -> Arrays:
        """Return the values at these places of each column `kind/NAME`, by that name."""
        prefix = f"{kind}/"
        return {key.removeprefix(prefix): rows[places] for key, rows in self.columns.items() if key.startswith(prefix)}

    def info(self, key: str, places: Array) -> Array:
        column = self.columns.get(f"info/{key}")
        return np.full(places.shape, np.nan, np.float32) if column is None else column[places]

    def state_dict(self) -> dict[str, Any]:
        """Return the filled rows, in segments, so that a checkpoint writes only those that have changed."""
        segments = {
            index: Segment(stamp, {name: rows[self._span(index)] for name, rows in self.columns.items()})
            for index, stamp in self._changed_at.items()
        }
        counts = {"size": self.size, "written": self.written}
        return counts | {"tails": self._tails, "changed_at": self._changed_at, "segments": segments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the stored rows, and the size that the ring had then."""
        self.size, self.written, self._tails = state["size"], state["written"], state["tails"]
        self.columns = {}
        for index, segment in state["segments"].items():
            if not self.columns:
                self._allocate({name: np.asarray(rows) for name, rows in segment.items()})
            for name, rows in segment.items():
                filled = self.columns[name][self._span(index)]
                filled[:] = np.asarray(rows)[: len(filled)]
        self._changed_at = dict(state["changed_at"])

    def _step_back(self, places: Array) -> Array:
        """Return the place before each. A first step stays, and one whose previous step is written over is left out."""
        is_first, previous = self.is_first_step(places), self.columns["previous"][places]
        return np.asarray(np.where(is_first, places, previous % self.size)[is_first | self._holds(previous)])

    def _find_rows(self, fragment: Fragment) -> Array:
        """Reserve rows. For each piece: how many its older frames need, its first row, and the tail that it joins."""
        found, table = [], (fragment.stream, fragment.first_step, fragment.length, fragment.end, fragment.first_rows)
        for stream, first_step, length, end, first_row in zip(*(column.tolist() for column in table), strict=True):
            tail_step, tail = self._tails.pop(stream, (NONE, NONE))
            joins = tail_step == first_step and self._holds(tail - length)
            older = 0 if joins or self._is_filled_with_newest(fragment.observation, first_row) else self._history
            found.append((older, self.written + older - joins, tail if joins else NONE))
            self.written += older + length + 1 - joins
            if end == End.CUT:
                self._tails[stream] = [first_step + length, self.written - 1]
        return np.array(found).T

    def _is_filled_with_newest(self, observed: Arrays, row: int) -> bool:
        """Return whether each stack repeats its newest frame, as at an episode's start, and so needs no older rows."""
        return all((part[row] == part[row, -1]).all() for name, part in observed.items() if self._frames[name] > 1)

    def _holds(self, rows: Any) -> Any:
        return rows >= self.written - self.size

    def _examples(self, fragment: Fragment) -> Arrays:
        """Return arrays of the right shape and type for the columns that every ring has."""
        frames = {name: part if self._frames[name] == 1 else part[:, 0] for name, part in fragment.observation.items()}
        link, flag = np.zeros(0, np.int64), np.zeros(0, bool)
        own = {"memory": fragment.memory, "next": link, "previous": link, "terminal": flag, "can_start": flag}
        return {f"observation/{name}": part for name, part in frames.items()} | own

    def _allocate(self, examples: Arrays) -> None:
        """Add the columns that are missing, as zeros or NaN. That moves the segments' borders, so all change."""
        for name, rows in examples.items():
            if name not in self.columns:
                self.columns[name] = np.zeros((self.size, *rows.shape[1:]), rows.dtype)
                if name.startswith("info/"):
                    self.columns[name][: self.filled] = np.nan
        self._segment_rows = max(1, _SEGMENT_BYTES // sum(rows[0].nbytes for rows in self.columns.values()))
        self._stamp(range(-(-self.filled // self._segment_rows)))

    def _stamp(self, segments: Iterable[int]) -> None:
        self._changed_at |= dict.fromkeys(segments, max(self._changed_at.values(), default=0) + 1)

    def _span(self, segment: int) -> slice:
        return slice(segment * self._segment_rows, min((segment + 1) * self._segment_rows, self.filled))
