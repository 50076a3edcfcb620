"""Follows each agent's step from its action to its outcome, which may come during a later task."""

import numpy as np

from muster.collector.actor import Closed
from muster.collector.envs.checks import Arrivals
from muster.collector.recorder import Recorder
from muster.core.data.agents import FIRST
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import STATE
from muster.policy.runtime.driver import Acted

HELD_STEPS = 200


class OpenSteps:
    """The steps of one group's agents, with a row for each agent of each env, as in `Actor`.

    An agent that ends before its episode does may still get a reward that its side shares. So its last step is held
    back until the episode is over or the agent returns, and takes in that reward. As long as no such reward has
    been seen, it is held for `HELD_STEPS` of its env at most, since the episode may never end.
    """

    def __init__(
        self, envs: int, span: slice, max_length: int | None, states: Array | None, info_keys: list[str]
    ) -> None:
        """Set up the rows of the group whose place among all agents is `span`.

        `states` has each env's latest state for a central critic, as an object that all its agents' steps share.
        """
        agents = span.stop - span.start
        self.recorder = Recorder(0, max_length, info_keys)
        self._info = np.zeros((envs, agents, len(info_keys)))
        """Each agent's numbers of `env.info_keys`, from its env's latest step."""
        self._has_failed, self._may_fail = np.zeros(envs, bool), False
        """Whether each env's latest step has failed, and whether this run's steps tell."""
        self._span, self._agents, self._states = span, agents, states
        self._next_ticket = 0
        self._tickets = np.full(envs * agents, -1)
        """The ticket of each row's latest action: the serial number by which the recorder joins it to its result."""
        self._streams, self._counts = np.zeros((2, envs * agents), np.int64)
        self._held: dict[int, tuple[Arrays, Arrays]] = {}
        """The result of each last step that is held back, by row: its observation and its columns."""
        self._steps_since_end: dict[int, int] = {}
        """By row, for the agents that have ended before their episodes, as long as no late reward has been seen."""
        self._pays_late = False

    def new_stream(self, env: int, stream: int) -> None:
        """Start the env's agents on new streams, so that no learner joins their next steps to earlier ones."""
        rows = slice(env * self._agents, (env + 1) * self._agents)
        self._streams[rows] = stream ^ np.arange(self._agents)  # a distinct id for each agent
        self._counts[rows] = 0
        self.release([env], None)

    def open(self, rows: Array, acted: Acted) -> None:
        self._tickets[rows] = tickets = np.arange(self._next_ticket, self._next_ticket + len(rows))
        self._next_ticket += len(rows)
        observation = self._with_state(acted.observation, rows)
        self.recorder.add_actions(observation, acted.record, ticket=tickets, action=acted.action, memory=acted.memory)

    def close(self, task: int, closed: Closed | None, steps: Arrivals) -> None:
        """Record for a task the steps that these env steps have completed, if any."""
        if self._info.size:
            self._info[steps.envs] = (
                steps.agent_info[:, self._span] if steps.agent_info.size else steps.numbers[:, None]
            )
        if steps.failed.size:
            self._has_failed[steps.envs], self._may_fail = steps.failed, True
        if self._held or self._steps_since_end:
            self._pay_late(task, steps)
        if closed is not None and steps.agent_flags.size:
            closed = self._hold_early_ends(closed, steps)
        if closed is not None:
            observation, columns = self._result(closed)
            self.recorder.add_results(observation, task, **columns)

    def release(self, envs: list[int], task: int | None) -> None:
        """Record the steps that are held for these envs, whose episodes are over."""
        for row in [row for row in self._held if row // self._agents in envs]:
            self._record_held(row, task)
        self._steps_since_end = {row: n for row, n in self._steps_since_end.items() if row // self._agents not in envs}

    def pack(self, task: int) -> Fragment | None:
        return self.recorder.pack(task, open_tickets=self._tickets)

    def _hold_early_ends(self, closed: Closed, steps: Arrivals) -> Closed | None:
        """Hold back the last steps of agents whose episodes go on. Return the other steps, if any."""
        has_ended = closed.terminated | closed.truncated
        if not has_ended.any():
            return closed
        going_on = steps.envs[~(steps.terminated | steps.truncated)]
        is_early = has_ended & (closed.rows[:, None] // self._agents == going_on).any(1)
        if not is_early.any():
            return closed
        for at in np.flatnonzero(is_early):
            self._held[int(closed.rows[at])] = self._result(closed.take(np.array([at])))
            if not self._pays_late:
                self._steps_since_end[int(closed.rows[at])] = 0
        return None if is_early.all() else closed.take(~is_early)

    def _result(self, closed: Closed) -> tuple[Arrays, Arrays]:
        rows = closed.rows
        columns = {
            "ticket": self._tickets[rows],
            "stream": self._streams[rows],
            "step": self._counts[rows],
            "reward": closed.reward,
            "terminated": closed.terminated,
            "truncated": closed.truncated,
        }
        if self._info.size:
            columns["info"] = self._info[np.divmod(rows, self._agents)]
        if self._may_fail:
            columns["failed"] = self._has_failed[rows // self._agents]
        self._counts[rows] = columns["step"] + 1
        return self._with_state(closed.observation, rows), columns

    def _pay_late(self, task: int, steps: Arrivals) -> None:
        flags, reward = steps.agent_flags[:, self._span], steps.agent_reward[:, self._span]
        for place, agent in zip(*np.nonzero((reward != 0) | (flags & FIRST > 0)), strict=True):
            row = int(steps.envs[place] * self._agents + agent)
            if row in self._steps_since_end and reward[place, agent]:
                self._pays_late, self._steps_since_end = True, {}
            if row in self._held:
                self._held[row][1]["reward"] += reward[place, agent]
            if flags[place, agent] & FIRST:
                self._steps_since_end.pop(row, None)
                if row in self._held:
                    self._record_held(row, task)
        stepped = set(steps.envs.tolist())
        for row in self._steps_since_end:
            self._steps_since_end[row] += row // self._agents in stepped
            if self._steps_since_end[row] == HELD_STEPS and row in self._held:
                self._record_held(row, task)
        self.release(steps.envs[steps.terminated | steps.truncated].tolist(), task)

    def _record_held(self, row: int, task: int | None) -> None:
        observation, columns = self._held.pop(row)
        self.recorder.add_results(observation, task, **columns)

    def _with_state(self, observation: Arrays, rows: Array) -> Arrays:
        return observation if self._states is None else observation | {STATE: self._states[rows // self._agents]}
