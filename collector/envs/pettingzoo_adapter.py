"""An env of several agents, in either of PettingZoo's APIs, behind the calling convention of a single one.

Its observation holds all agents' rows, and its action a dict for those that were flagged to act.
"""

from collections.abc import Mapping
from statistics import fmean
from typing import Any

import numpy as np

from muster.collector.envs.agent_table import AgentTable
from muster.collector.envs.controls import apply_controls, attribute_names
from muster.collector.envs.grouping import group_agents, whole_spaces
from muster.collector.envs.gym_adapter import Outcome, Started, as_flag
from muster.collector.envs.info import InfoReader
from muster.collector.envs.turn_pay import TurnPay, amounts
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Space, Spaces, show
from muster.core.system.errors import BadValue, ConfigError
from muster.worker.env_factory import EnvFactory
from muster.worker.slot import Slot

Infos = Mapping[Any, Any]


class PettingZooAdapter:
    def __init__(self, env: Any, factory: EnvFactory, slot: Slot) -> None:
        self.env, self._factory, self._slot = env, factory, slot
        self._ids = {str(agent): agent for agent in env.possible_agents}
        self._read_info = InfoReader(factory.settings.info_keys)
        self._steps, self._return = 0, 0.0
        self._state: Array | None = None

    def start(self) -> Started:
        """Reset the env for the first time, and find which API it has, its spaces and where it gives masks."""
        first = self.env.reset(seed=self._slot.seed)
        self._takes_turns = hasattr(self.env, "agent_selection")
        infos = self._infos_after_reset(first)
        agents = {name: self._describe(agent, infos) for name, agent in self._ids.items()}
        groups = group_agents(agents, self._factory.groups)
        self._table = AgentTable(groups, self._ids)
        self._turn_pay = TurnPay(self.env) if self._takes_turns else None
        self._has_own_state = self._factory.gives_state is True
        outcome = self._begin(first)
        state = None if self._state is None else Space.box(self._state.shape)
        spaces = whole_spaces(groups, state).model_copy(update={"takes_turns": self._takes_turns})
        return Started(spaces, self._time_limit(), outcome, attribute_names(self.env))

    def reset(self, seed: int | None, controls: Controls) -> Outcome:
        apply_controls(self.env, controls, self._slot.mode)
        return self._begin(self.env.reset(seed=seed))

    def step(self, actions: dict[str, Any]) -> Outcome:
        self._steps += 1
        is_cut = self._steps == self._factory.settings.max_episode_steps
        own = {self._ids[name]: action for name, action in actions.items()}
        if self._turn_pay is None:
            infos, is_over = self._step_together(own, is_cut)
        else:
            for action in own.values():  # there is one, unless the agent has only just come back
                self._turn_pay.step(action)
            infos = dict(self.env.infos)  # an agent's is removed with it
            is_over = self._next_turn(self._turn_pay, is_cut)
        before = self._return
        self._return, group_returns = self._table.returns()
        numbers, names = self._numbers(infos)
        if self._table.has_stray_mask:
            names.append(MASK)
        numbers += group_returns + (self._table.agent_returns() if self._factory.gives_returns else [])
        parts = self._parts(is_over)
        return parts, self._return - before, is_over, is_cut, numbers, names, self._take_agent_columns()

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _begin(self, result: Any) -> Outcome:
        self._steps, self._return = 0, 0.0
        infos = self._infos_after_reset(result)
        if not self.env.agents:
            raise BadValue("reset left its agents empty.")
        self._table.clear()
        self._table.count_in(self.env.agents)
        if self._turn_pay is not None:
            self._turn_pay.begin()
            self._next_turn(self._turn_pay, is_cut=False)
        else:
            for agent in self.env.agents:
                if agent in result[0]:
                    self._table.ask(agent, result[0][agent], infos.get(agent) or {})
        return self._parts(is_over=False), 0.0, False, False, [], [], self._take_agent_columns()

    def _step_together(self, actions: dict[Any, Any], is_cut: bool) -> tuple[Infos, bool]:
        """Step a parallel env, and return its infos and whether it is over. Agents with no observation sit out."""
        result, table = self.env.step(actions), self._table
        if not (isinstance(result, tuple | list) and len(result) == 5 and all(isinstance(x, Mapping) for x in result)):
            raise BadValue(
                f"step returned {show(result)}, not five dicts by agent: observations, rewards, terminations, "
                "truncations and infos."
            )
        observations, rewards, terminations, truncations, infos = result
        table.count_in(self.env.agents)
        for agent, amount in amounts(rewards).items():
            table.pay(agent, amount)
        live = [agent for agent in self.env.agents if not _has_ended(agent, terminations, truncations)]
        for agent in table.open_agents():
            if is_cut or agent not in live:
                terminated = as_flag(terminations.get(agent), "terminated")
                table.end(agent, observations.get(agent), infos.get(agent) or {}, terminated=terminated)
        for agent in live:
            if not is_cut and observations.get(agent) is not None:
                table.ask(agent, observations[agent], infos.get(agent) or {})
        return infos, not live

    def _next_turn(self, pay: TurnPay, is_cut: bool) -> bool:
        """Let the agents that have ended step with None, until one is to act. Return True if none is left."""
        env, table = self.env, self._table
        table.count_in(env.agents)
        for _ in range(2 * len(self._ids)):
            if not env.agents or not _has_ended(env.agent_selection, env.terminations, env.truncations):
                break
            agent = env.agent_selection
            table.pay(agent, pay.for_turn())
            self._end_in_turn(agent)
            pay.step(None)
            table.count_in(env.agents)
        live = [agent for agent in env.agents if not _has_ended(agent, env.terminations, env.truncations)]
        for agent, amount in pay.of_the_rest(is_over=is_cut or not live):
            table.pay(agent, amount)
        for agent in table.open_agents():
            if is_cut or not live or agent not in env.agents:
                self._end_in_turn(agent)
        if live and not is_cut:
            if (agent := env.agent_selection) not in live:
                raise BadValue(f"its agent_selection stays on {agent}, which has ended. step(None) must move it on.")
            table.pay(agent, pay.for_turn())
            if not table.has_just_ended(agent):  # or else its row holds the final observation of its last life
                table.ask(agent, env.observe(agent), env.infos.get(agent) or {})
        return not live

    def _end_in_turn(self, agent: Any) -> None:
        env = self.env
        observation = env.observe(agent) if agent in env.agents else None
        terminated = as_flag(env.terminations.get(agent), "terminated")
        self._table.end(agent, observation, env.infos.get(agent) or {}, terminated=terminated)

    def _parts(self, is_over: bool) -> list[Array]:
        """Return each group's observation parts, and after them the state for a central critic."""
        if self._has_own_state:
            self._read_state(is_over)
        if self._factory.gives_state and not self._has_own_state:
            self._state = self._table.observations()
        return self._table.parts() + ([] if self._state is None else [self._state])

    def _read_state(self, is_over: bool) -> None:
        """Read the env's `state()`. If that fails once the episode is over, the latest state stands in."""
        is_first = self._state is None
        try:
            given = self.env.state() if hasattr(self.env, "state") else None
            if given is None:
                raise NotImplementedError("it gave None")
            state = np.array(given, np.float32).ravel()
            if self._state is not None and state.shape != self._state.shape:
                raise ValueError(f"it gave {state.size} numbers, and earlier {self._state.size}")
            self._state = state
        except Exception as error:
            if is_first and isinstance(error, NotImplementedError):
                self._has_own_state = False
            elif not is_over:
                raise ConfigError(
                    f"policy.model.central_critic: the env's state() must give an array of one size, and failed with "
                    f"{type(error).__name__}: {error}. central_critic='observations' takes all agents' observations."
                ) from None

    def _take_agent_columns(self) -> tuple[Array, ...]:
        """Return the agents' rewards and flags, and with `env.info_keys` their own numbers."""
        if not self._factory.settings.info_keys:
            return self._table.take_rewards_and_flags()
        numbers = np.array([self._read_info.numbers(info) for info in self._table.closing_infos()])
        return *self._table.take_rewards_and_flags(), numbers

    def _numbers(self, infos: Infos) -> tuple[list[float], list[str]]:
        """Return each of `env.info_keys` as the mean over the agents that have it, and the new names in `infos`."""
        if not (keys := self._factory.settings.info_keys):
            return [], []
        read = [self._read_info(info) for info in infos.values() if isinstance(info, Mapping)]
        given = [[own[at] for own, _ in read if not np.isnan(own[at])] for at in range(len(keys))]
        return [fmean(values) if values else np.nan for values in given], [name for _, new in read for name in new]

    def _infos_after_reset(self, result: Any) -> Infos:
        if self._takes_turns:
            return dict(self.env.infos)
        if not (isinstance(result, tuple) and len(result) == 2 and all(isinstance(x, Mapping) for x in result)):
            raise BadValue(f"reset returned {show(result)}, not two dicts by agent: observations and infos.")
        return dict(result[1])

    def _describe(self, agent: Any, infos: Infos) -> Spaces:
        """Return an agent's spaces. It has a mask if any agent with equal spaces has one, as only movers need to."""
        own = self.env.observation_space(agent), self.env.action_space(agent)
        masked = [other for other in self._ids.values() if MASK in (infos.get(other) or {})]
        has_mask = any((self.env.observation_space(other), self.env.action_space(other)) == own for other in masked)
        try:
            return Spaces.of(*own, {MASK: None} if has_mask else {})
        except ConfigError as error:
            raise ConfigError(f"{error} This is for the agent {agent}.") from None

    def _time_limit(self) -> int | None:
        cycles = getattr(getattr(self.env, "unwrapped", self.env), "max_cycles", None)
        own = cycles * (len(self._ids) if self._takes_turns else 1) if isinstance(cycles, int) else None
        return self._factory.settings.max_episode_steps or own


def _has_ended(agent: Any, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> bool:
    terminated, truncated = terminations.get(agent, False), truncations.get(agent, False)
    if type(terminated) is type(truncated) is bool:
        return terminated or truncated
    return as_flag(terminated, "terminated") or as_flag(truncated, "truncated")
