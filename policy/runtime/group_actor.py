"""Drives collect or eval mode over envs of several agents: an `Actor` for each group, with a row for each agent."""

from typing import Any, NamedTuple

import numpy as np

from muster.core.data.agents import ACTS, CLOSES, FIRST, FLAGS, part_name
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError
from muster.policy.runtime.actor import Acted, Actor
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import ModeName


class Closed(NamedTuple):
    """The agents of one group whose steps an answer has completed."""

    places: tuple[Array, ...]
    """In the answer's [envs, agents]."""
    rows: Array
    observation: Arrays


class GroupActed(NamedTuple):
    env_action: list[Any]
    """For each env, a dict by agent."""
    groups: dict[str, tuple[Array, Acted]]
    """The rows that acted, and how."""


class GroupActor:
    """Agent j of env i has the row `i * agents + j` in its group."""

    def __init__(self, policy: ConfiguredPolicy, mode: ModeName, spaces: Spaces, envs: int) -> None:
        if not policy.pacing.unit.has_steps:
            raise ConfigError(
                "policy.type: one that learns from returns alone, as 'es' does, cannot have several agents."
            )
        self._groups, self._actors = spaces.groups, {}
        for name, group in spaces.groups.items():
            try:
                self._actors[name] = Actor(policy, mode, group.spaces, envs * len(group.agents))
            except ConfigError as error:
                raise ConfigError(f"{error} This is for the group {name}.") from None
        self._acts = {name: np.zeros((envs, len(group.agents)), bool) for name, group in spaces.groups.items()}
        self._parts = {name: list(group.spaces.stored) for name, group in spaces.groups.items()}

    def load(self, snapshot: Snapshot) -> None:
        for name, actor in self._actors.items():
            actor.load(snapshot.of_group(name))

    def observe(self, envs: Array, answer: Arrays, *, first: bool) -> dict[str, Closed]:
        """Each agent's flags say whether its observation is the first of a life."""
        closed = {}
        for name, actor in self._actors.items():
            flags = answer[part_name(name, FLAGS)]
            self._acts[name][envs] = flags & ACTS
            for flag in (CLOSES, FIRST):
                if len((places := np.nonzero(flags & flag))[0]):
                    rows = envs[places[0]] * flags.shape[1] + places[1]
                    raw = {part: answer[part_name(name, part)][places] for part in self._parts[name]}
                    stored = actor.observe(rows, raw, first=flag == FIRST)
                    if flag == CLOSES:
                        closed[name] = Closed(places, rows, stored)
        return closed

    def act(self, envs: Array, command: Command) -> GroupActed:
        acted = GroupActed([{} for _ in envs], {})
        for name, actor in self._actors.items():
            agents, (places, members) = self._groups[name].agents, np.nonzero(self._acts[name][envs])
            if len(places):
                rows = envs[places] * len(agents) + members
                acted.groups[name] = rows, (own := actor.act(rows, command))
                for place, member, action in zip(places.tolist(), members.tolist(), own.env_action, strict=True):
                    acted.env_action[place][agents[member]] = action
        return acted

    def try_once(self, command: Command) -> None:
        for actor in self._actors.values():
            actor.try_once(command)


def actor_for(policy: ConfiguredPolicy, mode: ModeName, spaces: Spaces, envs: int) -> Actor | GroupActor:
    return (GroupActor if spaces.groups else Actor)(policy, mode, spaces, envs)
