"""Loads a stored policy for a user's own program."""

import os
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from muster.core.config.source import ConfigLike, ConfigSource
from muster.core.data.archive import Array
from muster.core.system.errors import MusterError
from muster.policy.runtime.agent import Agent
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot


class GroupAgent(Agent):
    """A policy of several agents. Each call names one with `agent=`, and each name has its own memory."""

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> None:
        self.version = snapshot.version
        self.groups = {name: group.agents for name, group in snapshot.spaces.groups.items()}
        self._agents = {
            agent: Agent(snapshot.of_group(name), policy) for name, agents in self.groups.items() for agent in agents
        }

    def reset(self, envs: ArrayLike | None = None, *, agent: object = None) -> None:
        """Of all agents, unless one is named."""
        for each in self._agents.values() if agent is None else [self._named(agent)]:
            each.reset(envs)

    def act(self, *arguments: Any, agent: object = None, **options: Any) -> Any:
        return self._named(agent).act(*arguments, **options)

    def act_batch(self, *arguments: Any, agent: object = None, **options: Any) -> Any:
        return self._named(agent).act_batch(*arguments, **options)

    def probabilities(self, *arguments: Any, agent: object = None, **options: Any) -> Array:
        return self._named(agent).probabilities(*arguments, **options)

    def value(self, *arguments: Any, agent: object = None, **options: Any) -> float:
        return self._named(agent).value(*arguments, **options)

    def _named(self, agent: object) -> Agent:
        if str(agent) not in self._agents:
            given = "" if agent is None else f", not {agent!r}"
            raise MusterError(f"This policy has several agents. Pass agent= one of {', '.join(self._agents)}{given}.")
        return self._agents[str(agent)]


def load(path: str | os.PathLike[str], config: ConfigLike | None = None) -> Agent:
    """Load a snapshot, or a run folder's best one. `config` supplies your own code, if the policy has any."""
    snapshot, policy = read_policy(Path(path), None if config is None else ConfigSource.of(config))
    return (GroupAgent if snapshot.spaces.groups else Agent)(snapshot, policy)


def read_policy(path: Path, source: ConfigSource | None) -> tuple[Snapshot, ConfiguredPolicy]:
    snapshot = Snapshot.read(path)
    local = None if source is None else source.load().config
    return snapshot, ConfiguredPolicy.stored(snapshot.config, local)
