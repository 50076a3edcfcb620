"""Runs steps tasks on envs of several agents.

A task counts the env's steps. An agent's step is recorded with the env step that completes it, so in a game of turns
it may be carried over from an earlier task. Waiting for it instead would deadlock at lag 0.
"""

from collections import defaultdict
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.recorder import OpenSteps, Recorder
from muster.collector.steps import Job, StepsRunner
from muster.core.data.agents import FLAGS, REWARD, TERMINATED, TRUNCATED, GroupFragments, part_name
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import STATE
from muster.core.protocol.messages import StepsTask
from muster.policy.runtime.group_actor import Closed, GroupActed


class _GroupRecorder(Recorder):
    def __init__(self, version: int, max_length: int | None) -> None:
        super().__init__(version, max_length)
        self.groups: dict[str, Recorder] = defaultdict(lambda: Recorder(version, max_length))
        self.env_steps = 0

    def pack(self) -> GroupFragments | None:
        packed = {name: own for name, recorder in self.groups.items() if isinstance(own := recorder.pack(), Fragment)}
        steps, self.env_steps = self.env_steps, 0
        return GroupFragments(steps, packed) if steps else None


class AgentStepsRunner(StepsRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        spaces, envs = self._envs.spaces, len(self._envs)
        self._sizes = {name: len(group.agents) for name, group in spaces.groups.items()}
        self._open = {name: OpenSteps(envs * size) for name, size in self._sizes.items()}
        state = spaces.observation.get(STATE)
        self._state = None if state is None else np.zeros((envs, state.size), np.float32)
        self._closed: dict[str, Closed] = {}
        self._answer: Arrays = {}

    def _new_recorder(self, task: StepsTask) -> Recorder:
        return _GroupRecorder(task.version, self._max_length)

    def _act(self, job: Job, envs: Array) -> list[Any]:
        acted: GroupActed = self._actor.act(envs, job.task.command)
        for name, (rows, own) in acted.groups.items():
            columns = {"action": own.action, "memory": own.memory, "version": np.full(len(rows), job.task.version)}
            self._open[name].put(rows, self._with_state(own.observation, name, rows), own.record, columns)
        return acted.env_action

    def _observe(self, steps: Arrivals) -> Arrivals:
        self._note_state(steps)
        self._answer, self._closed = steps.observation, self._actor.observe(steps.envs, steps.observation, first=False)
        return steps

    def _take_resets(self, resets: Arrivals) -> None:
        self._note_state(resets)
        for name, size in self._sizes.items():
            self._open[name].numbers.reshape(-1, size)[resets.envs] += 1
        super()._take_resets(resets)

    def _record(self, recorder: Recorder, steps: Arrivals) -> None:
        assert isinstance(recorder, _GroupRecorder)
        recorder.env_steps += len(steps.envs)
        is_own = np.zeros(len(self._envs), bool)
        is_own[steps.envs] = True
        for name, closed in self._closed.items():
            envs, agents = np.divmod(closed.rows, self._sizes[name])
            if not len(own := np.flatnonzero(is_own[envs])):
                continue
            rows, tickets = closed.rows[own], self._new_tickets(len(own))
            flags, reward = (self._answer[part_name(name, part)][closed.places][own] for part in (FLAGS, REWARD))
            observation, record, columns = self._open[name].take(rows)
            version = columns.pop("version")
            recorder.groups[name].add_actions(observation, record, ticket=tickets, **columns)
            recorder.groups[name].add_results(
                self._with_state({part: values[own] for part, values in closed.observation.items()}, name, rows),
                ticket=tickets,
                stream=self._envs.stream[envs[own]] ^ agents[own],
                step=self._open[name].numbers[rows],
                version=version,
                reward=reward,
                terminated=flags & TERMINATED > 0,
                truncated=flags & TRUNCATED > 0,
            )

    def _note_state(self, arrivals: Arrivals) -> None:
        if self._state is not None:
            self._state[arrivals.envs] = arrivals.observation[STATE]

    def _with_state(self, observation: Arrays, group: str, rows: Array) -> Arrays:
        return observation if self._state is None else observation | {STATE: self._state[rows // self._sizes[group]]}
