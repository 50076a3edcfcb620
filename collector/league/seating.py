"""Splits each env's agents between the policy and that game's opponent.

To whatever steps the envs it is the policy's actor. The opponent's steps never leave it, so none is learned from.
"""

from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player
from muster.core.data.agents import ACTS, FLAGS, part_name
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.runtime.group_actor import Closed, GroupActed, GroupActor
from muster.policy.runtime.snapshot import Snapshot

_BOTH = 2


class Seating:
    def __init__(self, actor: GroupActor, spaces: Spaces, sides: list[list[str]], envs: int) -> None:
        self._actor, groups = actor, spaces.groups
        agents = [agent for group in groups.values() for agent in group.agents]
        self._is_own = np.array([[agent in side for agent in agents] for side in (*sides, agents)])
        """[seat, agent], with the agents in the order of their groups."""
        self._in_group = np.array([[agent in group.agents for group in groups.values()] for agent in agents], float)
        self._is_own_by_flags = {
            part_name(name, FLAGS): self._is_own[:, column > 0]
            for name, column in zip(groups, self._in_group.T, strict=True)
        }
        self._seat = np.full(envs, _BOTH)
        self._opponent: list[Player | None] = [None] * envs
        self._is_due = np.zeros(envs, bool)
        """Whether the opponent is to act."""
        self._return = np.zeros(envs)
        self.margin = np.zeros(envs)
        """So far in each game against an opponent: the mean return of the policy's side, less that of the other."""

    def seat(self, env: int, opponent: Player | None, seat: int) -> None:
        """Before a game's first observation. Without an opponent, the policy plays both sides."""
        self._opponent[env], self._seat[env] = opponent, _BOTH if opponent is None else seat
        self._return[env], self._is_due[env] = 0, False

    def is_playing(self, opponent: Player) -> bool:
        return opponent in self._opponent

    def own_side(self, steps: Arrivals) -> Arrivals:
        """With the reward and the groups' returns of the policy's agents alone.

        The envs' numbers end with each group's return and then each agent's, which is NaN unless it has taken part.
        """
        agents, groups = self._in_group.shape
        totals, is_own = steps.numbers[:, -agents:], self._is_own[self._seat[steps.envs]]
        takes_part, totals = np.isfinite(totals), np.nan_to_num(totals)
        own, other = takes_part & is_own, takes_part & ~is_own
        mean, against = ((totals * side).sum(1) / np.maximum(side.sum(1), 1) for side in (own, other))
        reward, self._return[steps.envs], self.margin[steps.envs] = (
            mean - self._return[steps.envs],
            mean,
            mean - against,
        )
        numbers, counts = steps.numbers[:, :-agents], own @ self._in_group
        numbers[:, -groups:] = (totals * own) @ self._in_group / np.where(counts, counts, np.nan)
        return steps._replace(reward=reward, numbers=numbers)

    def load(self, snapshot: Snapshot) -> None:
        self._actor.load(snapshot)

    def observe(self, envs: Array, answer: Arrays, *, first: bool) -> dict[str, Closed]:
        if (seats := self._seat[envs]).min() < _BOTH:
            own = {key: answer[key] * is_own[seats] for key, is_own in self._is_own_by_flags.items()}
            theirs = {key: answer[key] - flags for key, flags in own.items()}
            flags = np.bitwise_or.reduce(np.hstack(list(theirs.values())), axis=1)
            self._is_due[envs] = flags & ACTS
            for opponent, rows in self._by_opponent(envs, flags).items():
                opponent.observe(envs[rows], {key: part[rows] for key, part in (answer | theirs).items()})
            answer = answer | own
        return self._actor.observe(envs, answer, first=first)

    def act(self, envs: Array, command: Command) -> GroupActed:
        acted = self._actor.act(envs, command)
        for opponent, rows in self._by_opponent(envs, self._is_due[envs]).items():
            for row, actions in zip(rows, opponent.act(envs[rows]), strict=True):
                acted.env_action[row] |= actions
        return acted

    def _by_opponent(self, envs: Array, is_chosen: Array) -> dict[Any, list[int]]:
        rows: dict[Any, list[int]] = {}
        for row in is_chosen.nonzero()[0].tolist():
            rows.setdefault(self._opponent[envs[row]], []).append(row)
        return rows
