"""Chooses actions for a set of envs, with a `Driver` for each group of agents."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.core.data.agents import ACTS, CLOSES, FIRST, TERMINATED, TRUNCATED, part_name
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import UNNAMED, Spaces
from muster.core.protocol.messages import Command, Record, StepsTask
from muster.core.system.errors import ConfigError, DamagedFile
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Acted, Driver
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import ModeName


class Closed(NamedTuple):
    """The steps of one group's agents that an answer has completed."""

    rows: Array
    observation: Arrays
    """What each step led to, after preprocessing."""
    reward: Array
    terminated: Array
    truncated: Array

    def take(self, chosen: Array) -> "Closed":
        observation = {name: part[chosen] for name, part in self.observation.items()}
        return Closed(self.rows[chosen], observation, *(column[chosen] for column in self[2:]))


class Actions(NamedTuple):
    for_envs: Any
    """What `Rows.step` takes. With several agents, each env's is a dict by agent."""
    groups: dict[str, tuple[Array, Acted]]
    """The rows that acted and what their driver chose, by group."""


class Actor:
    """Acts for any subset of the envs: `observe` what they gave, then `act` on it.

    Agent j of env i has the row `i * agents + j` in its group. An env of one agent has one unnamed group.
    """

    def __init__(
        self, policy: ConfiguredPolicy, mode: ModeName, spaces: Spaces, envs: int, *, in_arrays: bool = False
    ) -> None:
        """Build the drivers. With `in_arrays`, actions come as arrays with a row for each env, and not in a list."""
        self._groups, self._spans, self._snapshot = spaces.by_group, spaces.group_spans, ""
        self.drivers: dict[str, Driver] = {}
        for name, group in self._groups.items():
            try:
                self.drivers[name] = Driver(policy, mode, group.spaces, envs * len(group.agents), is_vector=in_arrays)
            except ConfigError as error:
                raise ConfigError(f"{error} This is for the group {name}." if name else str(error)) from None
        self._is_to_act = {name: np.zeros((envs, len(group.agents)), bool) for name, group in spaces.groups.items()}
        self._parts = {name: list(group.spaces.stored) for name, group in spaces.groups.items()}

    def try_once(self, command: Command) -> None:
        """Act on made-up observations, so that a mode that cannot work is refused before any training."""
        for driver in self.drivers.values():
            driver.try_once(command)

    def load(self, snapshot: Snapshot) -> None:
        for name, driver in self.drivers.items():
            driver.load(snapshot.of_group(name) if name else snapshot)

    def prepare(self, task: StepsTask, read: Callable[[str], Snapshot]) -> None:
        """Load what a training task acts with."""
        if task.snapshot != self._snapshot:
            try:
                snapshot = read(task.acting or task.snapshot)
            except DamagedFile:  # the coordinator checks and remakes only the whole one
                snapshot = read(task.snapshot)
            self.load(snapshot)
            self._snapshot = task.snapshot

    def begin(self, env: int, episode: int) -> None:
        """Note which episode of a list this env is about to play. `Matches` picks the opponent by it."""

    def own_side(self, steps: Arrivals) -> Arrivals:
        """Return the steps with the policy's own reward, which leaves out that of any opponent."""
        return steps

    def games(self, envs: Array) -> list[tuple[str, Record]]:
        """Return the opponent's name and the result, for each of these envs that has just played an opponent."""
        return []

    def observe(self, answers: Arrivals, *, first: bool) -> dict[str, Closed]:
        """Take in resets (`first`) or steps. Return by group the steps that they complete."""
        envs = answers.envs
        if UNNAMED in self.drivers:
            stored = self.drivers[UNNAMED].observe(envs, answers.observation, first=first)
            return {UNNAMED: Closed(envs, stored, answers.reward, answers.terminated, answers.truncated)}
        closed = {}
        for name, driver in self.drivers.items():
            flags, reward = answers.agent_flags[:, self._spans[name]], answers.agent_reward[:, self._spans[name]]
            self._is_to_act[name][envs] = flags & ACTS
            for flag in (CLOSES, FIRST):
                places = np.nonzero(flags & flag)
                if not len(places[0]):
                    continue
                rows = envs[places[0]] * flags.shape[1] + places[1]
                raw = {part: answers.observation[part_name(name, part)][places] for part in self._parts[name]}
                stored = driver.observe(rows, raw, first=flag == FIRST)
                if flag == CLOSES:
                    own = flags[places]
                    closed[name] = Closed(rows, stored, reward[places], own & TERMINATED > 0, own & TRUNCATED > 0)
        return closed

    def act(self, envs: Array, command: Command) -> Actions:
        if UNNAMED in self.drivers:
            acted = self.drivers[UNNAMED].act(envs, command)
            return Actions(acted.env_action, {UNNAMED: (envs, acted)})
        actions = Actions([{} for _ in envs], {})
        for name, driver in self.drivers.items():
            agents = self._groups[name].agents
            places, members = np.nonzero(self._is_to_act[name][envs])
            if len(places):
                rows = envs[places] * len(agents) + members
                acted = driver.act(rows, command)
                actions.groups[name] = rows, acted
                for place, member, action in zip(places.tolist(), members.tolist(), acted.env_action, strict=True):
                    actions.for_envs[place][agents[member]] = action
        return actions
