"""Joins the pieces in a run's kept fragments into episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.data.experience import find_store, read_fragments
from muster.core.data.fragment import End, Fragment, concatenate, joined_info
from muster.core.data.spaces import STATE
from muster.core.system.errors import DamagedFile

_IDLE_BYTES, _IDLE_VERSIONS = 2**25, 8
"""An env that has added no step over this much of the store, and this many versions, is taken to have been replaced."""


class Episode(NamedTuple):
    """Consecutive steps of one agent, up to the end of its episode or to where they break off."""

    group: str
    observation: Arrays
    """[steps + 1, ...] for each stored part."""
    action: Array
    """[steps, ...]: the actions as the policy chose them."""
    reward: Array
    info: Arrays
    end: End
    has_start: bool
    """False if the episode's first steps were lost, as when a collector was cut off."""
    version: int
    """The version that chose its first action."""


@dataclass
class _Stream:
    """The steps of one agent in one life of its env that are in no finished episode yet."""

    next_step: int = 0
    has_start: bool = True
    joined: list[Episode] = field(default_factory=list)
    early: dict[int, Episode] = field(default_factory=dict)
    """The pieces that were stored before their predecessor, by first step."""
    seen_at: tuple[int, int] = (0, 0)
    """The bytes read and the newest version seen when this stream's latest piece was read."""

    def advance(self) -> Iterator[Episode]:
        """Join the pieces that follow on, and yield the episodes that they end."""
        while (piece := self.early.pop(self.next_step, None)) is not None:
            self.joined.append(piece)
            self.next_step += len(piece.reward)
            if piece.end != End.CUT:
                yield from self._finish()
                self.has_start = True

    def give_up(self) -> Iterator[Episode]:
        """Stop waiting for missing pieces, and yield all that there is."""
        yield from self._finish()
        while self.early:
            self.next_step, self.has_start = min(self.early), False
            yield from self.advance()
            yield from self._finish()

    def _finish(self) -> Iterator[Episode]:
        pieces, self.joined = self.joined, []
        if not pieces:
            return
        last = {name: part[-1:] for name, part in pieces[-1].observation.items()}
        earlier = [{name: part[:-1] for name, part in piece.observation.items()} for piece in pieces]
        episode = pieces[0]._replace(
            observation=concatenate([*earlier, last]),
            action=np.concatenate([piece.action for piece in pieces]),
            reward=np.concatenate([piece.reward for piece in pieces]),
            info=joined_info([(piece.info, len(piece.reward)) for piece in pieces]),
            end=pieces[-1].end,
            has_start=self.has_start,
        )
        self.has_start = False
        yield episode


class KeptEpisodes:
    """Iterates over a live or finished run's episodes, with one file and the unfinished episodes in memory.

    Each step of an intact store is in exactly one episode. Once it has met damage, it yields only whole episodes.
    """

    def __init__(self, path: Path) -> None:
        self.folder, self.index = find_store(path)
        self.damage: str | None = None
        """After an iteration that met damage: a sentence that counts what was left out."""

    def __iter__(self) -> Iterator[Episode]:
        self._is_damaged, self._env_steps_read = False, 0
        broken_steps, has_yielded = 0, False
        for episode in self._episodes():
            if self._is_damaged and not (episode.has_start and episode.end != End.CUT):
                broken_steps += len(episode.reward)
            else:
                has_yielded = True
                yield episode
        if self._is_damaged or self._env_steps_read < self.index.env_steps:
            self.damage = (
                f"{self.folder} is damaged or cut short. Left out: {self.index.env_steps - self._env_steps_read:,} env "
                f"steps that cannot be read, and {broken_steps:,} more steps of episodes that are not whole."
            )
            if not has_yielded:
                raise DamagedFile(f"{self.damage} No whole episode is left.")

    def _episodes(self) -> Iterator[Episode]:
        streams: dict[tuple[str, int], _Stream] = {}
        bytes_read = checked_at = version = 0
        for fragments, size in read_fragments(self.folder, self.index):
            if fragments is None:
                self._is_damaged = True
                continue
            bytes_read += size
            self._env_steps_read += fragments.steps
            for group, fragment in fragments.groups.items():
                version = max(version, int(fragment.version.max()))
                for number, first_step, piece in _pieces(group, fragment):
                    stream = streams.setdefault((group, number), _Stream())
                    stream.early[first_step] = piece
                    stream.seen_at = (bytes_read, version)
                    yield from stream.advance()
            if bytes_read - checked_at > _IDLE_BYTES:
                for stream in streams.values():
                    is_idle = stream.seen_at[0] <= checked_at and stream.seen_at[1] < version - _IDLE_VERSIONS
                    has_gap = any(piece.version < version - _IDLE_VERSIONS for piece in stream.early.values())
                    if is_idle or has_gap:
                        yield from stream.give_up()
                checked_at = bytes_read
        for stream in streams.values():
            yield from stream.give_up()


def _pieces(group: str, fragment: Fragment) -> Iterator[tuple[int, int, Episode]]:
    """Yield each piece with its stream and first step. They are copies, so that none keeps its fragment in memory."""
    columns = (fragment.stream, fragment.first_step, fragment.starts, fragment.length, fragment.end, fragment.version)
    parts = {name: part for name, part in fragment.observation.items() if name != STATE}
    for index, (stream, first_step, start, length, end, version) in enumerate(np.column_stack(columns).tolist()):
        steps, rows = slice(start, start + length), slice(start + index, start + index + length + 1)
        observation = {name: part[rows].copy() for name, part in parts.items()}
        info = {key: column[steps].copy() for key, column in fragment.info.items()}
        action, reward = fragment.action[steps].copy(), fragment.reward[steps].copy()
        yield stream, first_step, Episode(group, observation, action, reward, info, End(end), True, version)
