"""A league's actor in training: it draws each game's opponent from the task's, and tells how the games ended."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from muster.collector.actor import Closed
from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player, SnapshotPlayer, member_player
from muster.collector.league.seating import Seating
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Opponent, Record, StepsTask
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot

_RESULTS = {1: Record(wins=1), 0: Record(draws=1), -1: Record(losses=1)}


class LeagueActor(Seating):
    """Plays training games. A member of the pool is in memory only while the task or a game needs it."""

    def __init__(
        self, policy: ConfiguredPolicy, spaces: Spaces, envs: int, sides: list[list[str]], fixed: dict[str, Player]
    ) -> None:
        super().__init__(policy, "collect", spaces, envs, sides)
        self._fixed, self._new_member = fixed, partial(member_player, policy, spaces, envs)
        self._members: dict[str, SnapshotPlayer] = {}
        self._spare: list[SnapshotPlayer] = []
        """Players that are not in use, kept because loading weights is far quicker than building a player."""
        self._drawn: list[Opponent] = []
        self._names: list[str | None] = [None] * envs
        self._begun: Counter[str] = Counter()

    def prepare(self, task: StepsTask, read: Callable[[str], Snapshot]) -> None:
        wanted = {each.name: each.snapshot for each in task.opponents if each.snapshot}
        unused = [name for name, player in self._members.items() if player not in self._opponents]
        self._spare += [self._members.pop(name) for name in unused if name not in wanted]
        for name, snapshot in wanted.items():
            if name not in self._members:
                player = self._spare.pop() if self._spare else self._new_member()
                player.load(read(snapshot))
                self._members[name] = player
        self._drawn, self._generator = task.opponents, np.random.default_rng(task.seed)
        super().prepare(task, read)

    def observe(self, answers: Arrivals, *, first: bool) -> dict[str, Closed]:
        if first:
            self._draw_opponents(answers.envs)
        return super().observe(answers, first=first)

    def games(self, envs: Array) -> list[tuple[str, Record]]:
        names = [self._names[env] for env in envs.tolist()]
        signs = np.sign(self._margin[envs]).tolist()
        return [(name, _RESULTS[sign]) for name, sign in zip(names, signs, strict=True) if name is not None]

    def _draw_opponents(self, envs: Array) -> None:
        ends = np.cumsum([each.share for each in self._drawn])
        picks = np.searchsorted(ends, self._generator.random(len(envs)), side="right")
        for env, pick in zip(envs.tolist(), picks.tolist(), strict=True):
            self._names[env] = name = self._drawn[pick].name if pick < len(ends) else None
            if name is None:
                self._seat(env, None, 0)
            else:
                self._begun[name] += 1
                self._seat(env, self._members.get(name) or self._fixed[name], self._begun[name] % 2)
