"""An actor that splits each env's agents between the policy and that game's opponent.

The opponent's steps never leave it, so none is learned from.
"""

import numpy as np

from muster.collector.actor import Actions, Actor, Closed
from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player
from muster.core.data.agents import ACTS
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.state import ModeName

_BOTH = 2
"""The seat of a policy that plays both sides."""


class Seating(Actor):
    def __init__(
        self, policy: ConfiguredPolicy, mode: ModeName, spaces: Spaces, envs: int, sides: list[list[str]]
    ) -> None:
        super().__init__(policy, mode, spaces, envs)
        groups, agents = spaces.groups.values(), spaces.agents
        self._is_own = np.array([[agent in side for agent in agents] for side in (*sides, agents)])
        """Whether the policy plays each agent from each seat, as [seats, agents]."""
        self._in_group = np.array([[agent in group.agents for group in groups] for agent in agents], float)
        self._seats = np.full(envs, _BOTH)
        self._opponents: list[Player | None] = [None] * envs
        self._is_opponents_turn = np.zeros(envs, bool)
        self._return = np.zeros(envs)
        self._margin = np.zeros(envs)
        """The mean return so far of the policy's side in each env, less that of its opponent's side."""

    def own_side(self, steps: Arrivals) -> Arrivals:
        """Return the steps with the reward and the groups' returns of the policy's agents alone.

        The envs' numbers end with each group's return and then each agent's, which is NaN unless it has taken part.
        """
        envs = steps.envs
        agents, groups = self._in_group.shape
        totals, is_own = steps.numbers[:, -agents:], self._is_own[self._seats[envs]]
        takes_part, totals = np.isfinite(totals), np.nan_to_num(totals)
        own, other = takes_part & is_own, takes_part & ~is_own
        mean, against = ((totals * side).sum(1) / np.maximum(side.sum(1), 1) for side in (own, other))
        reward = mean - self._return[envs]
        self._return[envs], self._margin[envs] = mean, mean - against
        numbers, counts = steps.numbers[:, :-agents], own @ self._in_group
        numbers[:, -groups:] = (totals * own) @ self._in_group / np.where(counts, counts, np.nan)
        return steps._replace(reward=reward, numbers=numbers)

    def observe(self, answers: Arrivals, *, first: bool) -> dict[str, Closed]:
        envs, seats = answers.envs, self._seats[answers.envs]
        if seats.min() < _BOTH:
            own = answers.agent_flags * self._is_own[seats]
            theirs = answers._replace(agent_flags=answers.agent_flags - own)
            flags = np.bitwise_or.reduce(theirs.agent_flags, axis=1)
            self._is_opponents_turn[envs] = flags & ACTS
            for opponent, places in self._by_opponent(envs, flags).items():
                opponent.observe(theirs.take(np.array(places)))
            answers = answers._replace(agent_flags=own)
        return super().observe(answers, first=first)

    def act(self, envs: Array, command: Command) -> Actions:
        actions = super().act(envs, command)
        for opponent, places in self._by_opponent(envs, self._is_opponents_turn[envs]).items():
            for place, theirs in zip(places, opponent.act(envs[places]), strict=True):
                actions.for_envs[place] |= theirs
        return actions

    def _seat(self, env: int, opponent: Player | None, seat: int) -> None:
        """Seat the policy before a game's first observation. Without an opponent, it plays both sides."""
        self._opponents[env], self._seats[env] = opponent, _BOTH if opponent is None else seat
        self._return[env], self._is_opponents_turn[env] = 0, False

    def _by_opponent(self, envs: Array, is_chosen: Array) -> dict[Player, list[int]]:
        """Return the chosen places in `envs`, by their games' opponent."""
        places: dict[Player, list[int]] = {}
        for place in is_chosen.nonzero()[0].tolist():
            if (opponent := self._opponents[envs[place]]) is not None:
                places.setdefault(opponent, []).append(place)
        return places
