"""The steps that a collector sends to the learner."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np

from muster.core.data.archive import Array, Arrays, Format
from muster.core.data.frames import is_stacked, pack_frames, unpack_frames

_FORMAT = Format(
    "fragment", 4, upgrades={1: lambda tree: tree | {"stacks": {}}, 2: lambda tree: tree | {"info": {}}, 3: dict}
)
"""Format 4 added `End.FAILED`, which an older reader would bootstrap through."""


class End(IntEnum):
    """Why a piece stops where it does."""

    CUT = 0
    TERMINATED = 1
    TRUNCATED = 2
    FAILED = 3
    """The last step failed, and got `env.failure_reward`. Learn mode sees it as `TERMINATED`."""


@dataclass(frozen=True)
class Fragment:
    """Pieces of experience, packed end to end.

    A piece is a run of consecutive steps from one episode of one stream, a stream being one life of one
    env. A piece of n steps has n + 1 observations: the last is what its final action led to. So no
    episode starts inside a piece, nothing is padded, and final observations need no place of their own.
    """

    observation: Arrays
    """[steps + pieces, ...] per part, after per-env preprocessing and before normalization."""

    action: Array
    """[steps, ...], as the policy chose it."""
    reward: Array
    """[steps], as the env gave it."""
    record: Arrays
    """[steps, ...] each: what collect mode noted down for learn mode."""

    length: Array
    """[pieces]"""
    end: Array
    """[pieces], each an `End`."""
    stream: Array
    """[pieces]"""
    first_step: Array
    """[pieces]: how many steps the stream had taken before the piece."""
    version: Array
    """[pieces]: the version that acted."""
    memory: Array
    """[pieces, memory size]: collect mode's memory before the piece's first step."""
    info: Arrays = field(default_factory=dict)
    """[steps] for each of `env.info_keys`, and NaN where the env did not give it."""

    @property
    def steps(self) -> int:
        return len(self.reward)

    @property
    def starts(self) -> Array:
        """[pieces]: the index of each piece's first step."""
        return np.asarray(np.cumsum(self.length) - self.length)

    @property
    def first_rows(self) -> Array:
        """[pieces]: the row of each piece's first observation."""
        return self.starts + np.arange(len(self.length))

    @property
    def rows(self) -> Array:
        """[steps]: the row of the observation that each step acted on. Its outcome is one row on."""
        return ranges(self.first_rows, self.length)

    @property
    def terminated(self) -> Array:
        """[steps]: whether the episode terminated there, or failed."""
        is_final = (self.end == End.TERMINATED.value) | (self.end == End.FAILED.value)
        return self._at_last_steps(is_final, elsewhere=False)

    @property
    def failed(self) -> Array:
        """[steps]"""
        return self._at_last_steps(self.end == End.FAILED.value, elsewhere=False)

    @property
    def continues(self) -> Array:
        """[steps]: whether the following step here is the next step of the same episode."""
        joins = np.zeros(len(self.length), bool)
        follows = self.first_step[1:] == (self.first_step + self.length)[:-1]
        joins[:-1] = follows & (self.stream[1:] == self.stream[:-1]) & (self.end[:-1] == End.CUT.value)
        return self._at_last_steps(joins, elsewhere=True)

    def _at_last_steps(self, per_piece: Array, *, elsewhere: bool) -> Array:
        flags = np.full(self.steps, elsewhere)
        flags[np.cumsum(self.length) - 1] = per_piece
        return flags

    def select(self, pieces: Array) -> "Fragment":
        """Return a fragment of these pieces, in this order."""
        steps = ranges(self.starts[pieces], self.length[pieces])
        rows = ranges(self.first_rows[pieces], self.length[pieces] + 1)
        return Fragment(
            observation={name: part[rows] for name, part in self.observation.items()},
            action=self.action[steps],
            reward=self.reward[steps],
            record={name: column[steps] for name, column in self.record.items()},
            info={key: column[steps] for key, column in self.info.items()},
            **{name: getattr(self, name)[pieces] for name in _PER_PIECE},
        )

    def cut(self, longest: int) -> "Fragment":
        """Split the pieces to at most `longest` steps. Each part gets the memory of its original piece."""
        parts = -(-self.length // longest)
        piece = np.repeat(np.arange(len(parts)), parts)
        offset = longest * ranges(np.zeros_like(parts), parts)
        length = np.minimum(longest, self.length[piece] - offset)
        rows = ranges(self.first_rows[piece] + offset, length + 1)
        own = {name: getattr(self, name)[piece] for name in _PER_PIECE}
        own["end"] = np.where(offset + length < self.length[piece], End.CUT, own["end"]).astype(self.end.dtype)
        own |= {"length": length, "first_step": own["first_step"] + offset}
        return replace(self, observation={name: part[rows] for name, part in self.observation.items()}, **own)

    @classmethod
    def join(cls, fragments: Sequence["Fragment"]) -> "Fragment":
        """Join fragments into one, with its pieces sorted by stream and step."""
        per_piece = {name: np.concatenate([getattr(each, name) for each in fragments]) for name in _PER_PIECE}
        sorting = np.lexsort((per_piece["first_step"], per_piece["stream"]))
        if len(fragments) == 1 and (sorting[1:] > sorting[:-1]).all():
            return fragments[0]
        length, new_place = per_piece["length"], sorting.argsort()
        first_steps = (np.cumsum(length[sorting]) - length[sorting])[new_place]
        steps, rows = ranges(first_steps, length), ranges(first_steps + new_place, length + 1)
        first = fragments[0]
        info = joined_info([(each.info, each.steps) for each in fragments])
        return cls(
            observation={
                key: _scatter([each.observation[key] for each in fragments], rows) for key in first.observation
            },
            action=_scatter([each.action for each in fragments], steps),
            reward=_scatter([each.reward for each in fragments], steps),
            record={key: _scatter([each.record[key] for each in fragments], steps) for key in first.record},
            info={key: _scatter([column], steps) for key, column in info.items()},
            **{name: column[sorting] for name, column in per_piece.items()},
        )

    def to_bytes(self) -> bytes:
        return _FORMAT.dump(self.to_tree())

    @classmethod
    def from_bytes(cls, data: bytes, name: object = "the fragment") -> "Fragment":
        return cls.from_tree(_FORMAT.load(data, name))

    def to_tree(self) -> dict[str, Any]:
        """Return the fragment as a tree to store, with each frame of a stacked observation only once."""
        stacks = {name: pack_frames(part) for name, part in self.observation.items() if is_stacked(part)}
        return vars(self) | {"observation": self.observation | dict.fromkeys(stacks), "stacks": stacks}

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Fragment":
        unpacked = {name: unpack_frames(**packed) for name, packed in tree.pop("stacks").items()}
        return cls(**tree | {"observation": tree["observation"] | unpacked})


_PER_PIECE = ("length", "end", "stream", "first_step", "version", "memory")


def ends_of(failed: Any, terminated: Any, truncated: Any) -> Array:
    """Return each step's `End`, from flags of which the first that is set counts."""
    ends = np.where(terminated, End.TERMINATED.value, np.where(truncated, End.TRUNCATED.value, End.CUT.value))
    return np.where(failed, End.FAILED.value, ends)


def ranges(starts: Array, lengths: Array) -> Array:
    """Concatenate `range(start, start + length)` for each pair."""
    offsets = np.cumsum(lengths) - lengths
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - offsets, lengths))


def _scatter(parts: Sequence[Array], places: Array) -> Array:
    """Put the parts' rows, end to end, at these places of a new array. It is the only copy that is made."""
    whole = np.empty((len(places), *parts[0].shape[1:]), np.result_type(*{part.dtype for part in parts}))
    start = 0
    for part in parts:
        whole[places[start : start + len(part)]] = part
        start += len(part)
    return whole


def joined_info(tables: Sequence[tuple[Arrays, int]]) -> Arrays:
    """Join `info` tables, each given with its steps. A resume may have changed their keys."""
    keys = dict.fromkeys(key for table, _ in tables for key in table)
    return {key: np.concatenate([table.get(key, np.full(steps, np.nan)) for table, steps in tables]) for key in keys}


def concatenate(tables: Sequence[Arrays]) -> Arrays:
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}
