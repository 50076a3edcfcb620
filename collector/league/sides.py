"""Finds the two sides of a game."""

from collections import defaultdict
from itertools import chain

from muster.collector.envs.grouping import stem_of
from muster.core.config.league import LeagueSettings
from muster.core.data.agents import matches
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError


def find_sides(spaces: Spaces, league: LeagueSettings | None) -> list[list[str]]:
    if not spaces.groups:
        raise ConfigError("policy.eval.opponents: this is not a game of two sides. The env has one agent.")
    agents = sorted(spaces.agents)
    if league is not None and league.sides is not None:
        return _given_sides(agents, league.sides)
    by_stem = defaultdict(list)
    for agent in agents:
        by_stem[stem_of(agent)].append(agent)
    for sides in ([[agent] for agent in agents], [*by_stem.values()], [each.agents for each in spaces.groups.values()]):
        if len(sides) == 2:
            return sides
    raise ConfigError(
        f"{'league' if league else 'policy.eval.opponents'}: this is not a game of two sides. Its agents are "
        f"{', '.join(agents)}. If they form two teams, name those as in league.sides=[['red_*'], ['blue_*']]."
    )


def _given_sides(agents: list[str], patterns: list[list[str]]) -> list[list[str]]:
    for pattern in chain(*patterns):
        if not any(matches(agent, pattern) for agent in agents):
            raise ConfigError(f"league.sides: {pattern!r} matches none of {', '.join(agents)}.")
    sides = [[agent for agent in agents if any(matches(agent, pattern) for pattern in side)] for side in patterns]
    for agent in agents:
        if (count := sum(agent in side for side in sides)) != 1:
            raise ConfigError(f"league.sides: {agent} is on {'both sides' if count else 'neither side'}.")
    return sides
