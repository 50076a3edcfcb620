"""Keeps track of one env's agents: their observations, rewards and flags, in arrays with a row for each agent."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from muster.core.data.agents import ACTS, CLOSES, FIRST, TERMINATED, TRUNCATED
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Flattener, Group, Spaces
from muster.core.system.errors import BadValue, ConfigError


@dataclass(eq=False)
class _Agent:
    name: str
    spaces: Spaces
    flatten: Flattener
    parts: list[Array]
    """The observation arrays of the agent's group, in which it has the row `row`."""
    row: int
    is_open: bool = False
    """Whether the agent has acted, and has yet to see the outcome."""
    has_acted: bool = False
    owed: float = 0.0
    """The reward for the agent's latest action that no answer has carried yet."""
    total: float = 0.0
    takes_part: bool = False
    flags: int = 0
    reward: float = 0.0
    info: Mapping[str, Any] = field(default_factory=dict)
    """The `info` that came with the close of the agent's latest step."""

    def may_act(self) -> bool:
        """Return whether the agent's mask allows an action. This runs at every move, so it has to be quick."""
        mask = self.parts[-1][self.row]
        return bool(self.spaces.has_legal_action(mask[None])[0] if self.spaces.action.shape else np.count_nonzero(mask))


class AgentTable:
    """The agents of one env. An agent's step lasts from one of its actions to the next, or to its end."""

    def __init__(self, groups: dict[str, Group], ids: Mapping[str, Any]) -> None:
        """Set up the rows. `ids` maps each agent's name to the env's own key for it."""
        self._groups: list[list[_Agent]] = []
        self._agents: dict[Any, _Agent] = {}
        self.has_stray_mask = False
        for group in groups.values():
            flatten, count = Flattener(group.spaces), len(group.agents)
            parts = [
                np.stack([np.clip(0, *space.bounds).astype(space.dtype)] * count)
                for space in group.spaces.stored.values()
            ]
            agents = [_Agent(name, group.spaces, flatten, parts, row) for row, name in enumerate(group.agents)]
            self._groups.append(agents)
            self._agents |= {ids[agent.name]: agent for agent in agents}

    def clear(self) -> None:
        for agent in self._agents.values():
            agent.is_open = agent.has_acted = agent.takes_part = False
            agent.total, agent.owed, agent.flags = 0.0, 0.0, 0

    def count_in(self, agents: Iterable[Any]) -> None:
        for agent in agents:
            if agent not in self._agents:
                raise ConfigError(f"env: {agent!r} is in its agents, but not in its possible_agents. List all there.")
            self._agents[agent].takes_part = True

    def open_agents(self) -> list[Any]:
        return [key for key, agent in self._agents.items() if agent.is_open]

    def has_just_ended(self, key: Any) -> bool:
        return bool(self._agents[key].flags & (TERMINATED | TRUNCATED))

    def pay(self, key: Any, reward: float) -> None:
        """Add a reward to an agent's return, and to its latest step if it has one, even after the agent has ended."""
        if (agent := self._agents.get(key)) is None:
            return
        agent.total += reward
        if agent.is_open:
            agent.owed += reward
        elif agent.has_acted:
            agent.reward += reward

    def ask(self, key: Any, observation: Any, info: Mapping[str, Any]) -> None:
        """Flag an agent to act on this observation, which closes its open step."""
        agent = self._agents[key]
        self._write(agent, observation, info)
        if agent.spaces.mask_in is None:
            self.has_stray_mask |= MASK in info
        elif not agent.may_act():
            raise BadValue(
                f"the {MASK} of {agent.name} is missing, or allows no action. If it is not its turn, give it no "
                "observation, or give the env in turns (AEC)."
            )
        agent.info = info
        agent.flags = ACTS | (CLOSES if agent.is_open else FIRST)
        agent.reward, agent.owed = agent.reward + agent.owed, 0.0
        agent.is_open = agent.has_acted = True

    def end(self, key: Any, observation: Any, info: Mapping[str, Any], *, terminated: bool) -> None:
        """Close an agent's last step. Without a final observation, its latest one stands in."""
        if (agent := self._agents[key]).is_open:
            if observation is not None:
                self._write(agent, observation, info)
            if agent.spaces.mask_in and not agent.may_act():
                agent.parts[-1][agent.row] = True
            agent.flags, agent.reward = CLOSES | (TERMINATED if terminated else TRUNCATED), agent.owed
            agent.is_open, agent.owed, agent.info = False, 0.0, info

    def parts(self) -> list[Array]:
        """Return copies of each group's observation parts, in the order of `whole_spaces`."""
        return [part.copy() for agents in self._groups for part in agents[0].parts]

    def take_rewards_and_flags(self) -> tuple[Array, Array]:
        """Return each agent's reward and flags for this answer, and clear them."""
        agents = self._agents.values()
        rewards, flags = np.array([agent.reward for agent in agents]), np.array([agent.flags for agent in agents], "u1")
        for agent in agents:
            agent.flags, agent.reward = 0, 0.0
        return rewards, flags

    def closing_infos(self) -> list[Mapping[str, Any]]:
        """Return each agent's `info` if this answer closes a step of its own, and else an empty one."""
        return [agent.info if agent.flags & CLOSES else {} for agent in self._agents.values()]

    def returns(self) -> tuple[float, list[float]]:
        """Return the mean return so far of the agents that have taken part, and each group's mean or NaN."""
        totals = [[agent.total for agent in agents if agent.takes_part] for agents in self._groups]
        mean = sum(map(sum, totals)) / sum(map(len, totals))
        return mean, [sum(own) / len(own) if own else np.nan for own in totals]

    def agent_returns(self) -> list[float]:
        return [agent.total if agent.takes_part else np.nan for agents in self._groups for agent in agents]

    def observations(self) -> Array:
        """Return all agents' latest observations as one vector, with zeros for those that are not in play."""
        rows = []
        for agents in self._groups:
            is_here = np.array([agent.is_open or bool(agent.flags) for agent in agents])[:, None]
            parts = agents[0].parts[: len(agents[0].spaces.observation)]
            rows += [(part.reshape(len(agents), -1) * is_here).ravel() for part in parts]
        return np.concatenate(rows).astype(np.float32)

    def _write(self, agent: _Agent, observation: Any, info: Mapping[str, Any]) -> None:
        try:
            parts = agent.flatten(observation, info)
        except BadValue as error:
            raise BadValue(f"for {agent.name}, {error}") from None
        for rows, part in zip(agent.parts, parts, strict=True):
            rows[agent.row] = part
