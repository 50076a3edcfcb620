"""Reads the rewards of a game in turns (PettingZoo's AEC API)."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from muster.collector.envs.gym_adapter import as_number


def amounts(rewards: Mapping[Any, Any]) -> dict[Any, float]:
    """Return each agent's reward as a float."""
    return {
        agent: float(reward if isinstance(reward, float | int) else as_number(reward, "reward"))
        for agent, reward in rewards.items()
    }


class TurnPay:
    """Pays each agent as its turn comes, with what `last()` hands out, as in PettingZoo's own loop.

    An env that keeps no such totals pays what its `rewards` have shown since the agent's last turn. Many such envs
    leave `rewards` as they are when an agent that has ended steps with None, so there only a new amount counts.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._shown: defaultdict[Any, float] = defaultdict(float)
        self._rewards: dict[Any, float] = {}
        self._keeps_totals = self._has_last = False
        self._is_turn_paid = False
        with suppress(AttributeError, LookupError, TypeError):
            self._has_last = bool(env.last(observe=False))

    def begin(self) -> None:
        """Forget the last episode's rewards. Call it after each reset."""
        self._shown.clear()
        self._rewards, self._is_turn_paid = {}, False

    def step(self, action: Any) -> None:
        """Step the env, and note what its `rewards` show."""
        self._env.step(action)
        self._is_turn_paid = False
        before, self._rewards = self._rewards, amounts(self._env.rewards)
        for agent, amount in self._rewards.items():
            if action is not None or amount != before.get(agent):
                self._shown[agent] += amount

    def for_turn(self) -> float:
        """Return the reward of the agent whose turn it is, or 0 if this turn has been paid already."""
        if self._is_turn_paid:
            return 0.0
        self._is_turn_paid = True
        agent = self._env.agent_selection
        return self._take(agent, self._env.last(observe=False)[1] if self._has_last else self._total(agent))

    def of_the_rest(self, *, is_over: bool) -> Iterator[tuple[Any, float]]:
        """Yield the rewards of agents that get no further turn: those that have left, and at an episode's end all."""
        env = self._env
        for agent in [agent for agent in self._shown if agent not in env.agents]:
            yield agent, self._shown.pop(agent)
        if is_over:
            for agent in env.agents:
                yield agent, self.for_turn() if agent == env.agent_selection else self._take(agent, self._total(agent))

    def _total(self, agent: Any) -> Any:
        return getattr(self._env, "_cumulative_rewards", {}).get(agent, 0)

    def _take(self, agent: Any, total: Any) -> float:
        handed_out, shown = amounts({agent: total})[agent], self._shown.pop(agent, 0.0)
        self._keeps_totals |= handed_out != 0
        return handed_out if self._keeps_totals else shown
