"""Sorts an env's agents into groups that share weights."""

import re
from collections.abc import Mapping

from muster.core.data.agents import matches, part_name
from muster.core.data.spaces import STATE, Group, Space, Spaces
from muster.core.system.errors import ConfigError


def group_agents(agents: dict[str, Spaces], patterns: Mapping[str, list[str]]) -> dict[str, Group]:
    """Group the agents by the patterns of `policy.groups`, and the remaining agents by equal spaces."""
    groups: dict[str, list[str]] = {}
    left = sorted(agents)
    for name, own in patterns.items():
        for pattern in own:
            if not any(matches(agent, pattern) for agent in agents):
                raise ConfigError(f"policy.groups.{name}: {pattern!r} matches none of {', '.join(sorted(agents))}.")
        groups[name] = [agent for agent in sorted(agents) if any(matches(agent, pattern) for pattern in own)]
        for agent in groups[name]:
            if agent not in left:
                raise ConfigError(f"policy.groups.{name}: {agent} is in another group already.")
            first = groups[name][0]
            if found := agents[agent].differences(agents[first]):
                raise ConfigError(f"policy.groups.{name}: {agent} cannot share the weights of {first}: its {found}.")
            left.remove(agent)
    while left:
        alike = [agent for agent in left if agents[agent] == agents[left[0]]]
        groups[_name_for(alike, taken=groups)] = alike
        left = [agent for agent in left if agent not in alike]
    return {name: Group(agents=groups[name], spaces=agents[groups[name][0]]) for name in sorted(groups)}


def whole_spaces(groups: dict[str, Group], state: Space | None) -> Spaces:
    """Return the spaces of the env's whole answer: each group's arrays, with a row for each agent, and the state."""
    parts: dict[str, Space] = {}
    for name, group in groups.items():
        count = len(group.agents)
        for part, space in group.spaces.stored.items():
            parts[part_name(name, part)] = Space.of(space.kind, (count, *space.shape), *space.bounds, space.dtype)
    if state is not None:
        parts[STATE] = state
        groups = {
            name: Group(agents=group.agents, spaces=group.spaces.model_copy(update={"state": state}))
            for name, group in groups.items()
        }
    return Spaces(observation=parts, routes={}, action=Space.box((0,)), groups=groups)


def stem_of(agent: str) -> str:
    return re.sub(r"[\W\d_]+$", "", agent)


def _name_for(agents: list[str], taken: Mapping[str, object]) -> str:
    """Return a free name for a group of agents, such as `agent` for `agent_0` and `agent_1`."""
    stem, *others = set(map(stem_of, agents))
    numbered = [f"{agents[0]}_{number}" for number in range(len(taken) + 1)]
    names = [stem if stem and not others else "agents", agents[0], *numbered]
    return next(name for name in (re.sub(r"[^\w-]+", "_", name)[:50] for name in names) if name not in taken)
