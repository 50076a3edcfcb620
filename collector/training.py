"""The training episodes of envs that cannot be stepped at will: external ones, and the rows of a vector env.

A task counts the outcomes that it records, and waits for none. So a step that comes late, or that a task has no room
for, goes to whichever task is in hand next, with the version that chose its action.
"""

from collections import deque
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.info_metrics import InfoMeans
from muster.collector.recorder import OpenSteps, Recorder
from muster.core.data.archive import Array
from muster.core.data.file_names import file_name
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Collected, StepsTask
from muster.core.protocol.pacing import Counters
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seed_torch
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.exchange import Exchange

_NONE = np.zeros(0, np.int64)


class Training:
    def __init__(self, experiment: Experiment, spaces: Spaces, envs: int, seed: int, exchange: Exchange) -> None:
        self.task: StepsTask | None = None
        self.envs, self.room = envs, 0
        """`room` is the steps that the task has yet to get."""
        self._env, self._longest_piece = experiment.settings.env, experiment.policy.settings.sequence_length
        self._actor = Actor(experiment.policy, "collect", spaces, envs, is_vector=self._env.is_vector)
        self._exchange = exchange
        self._actor.try_once(experiment.policy.command(Counters(env_steps=0, version=0)))
        self._streams = np.array([derive_seed(seed, env, bits=63) for env in range(envs)])
        self._open, self._info = OpenSteps(envs), InfoMeans(self._env.info_keys, (), envs)
        self._returns, self.lengths = np.zeros(envs), np.zeros(envs, np.int64)
        self._outcomes: deque[Arrivals] = deque()
        self._snapshot = ""

    def begin(self, task: StepsTask) -> None:
        if task.snapshot != self._snapshot:
            self._actor.load(Snapshot.from_bytes(self._exchange.read(task.snapshot), task.snapshot))
            self._snapshot = task.snapshot
        seed_torch(task.seed)
        self.task, self.room, self._recorder = task, task.steps, Recorder(task.version, self._longest_piece)

    def take_resets(self, resets: Arrivals) -> None:
        self._actor.observe(resets.envs, resets.observation, first=True)
        self._open.numbers[resets.envs] += 1  # a gap, so that no learner joins steps across a cut
        self._returns[resets.envs] = self.lengths[resets.envs] = 0
        self._info.clear(resets.envs)

    def take_steps(self, steps: Arrivals) -> None:
        self._outcomes.append(steps)

    @property
    def has_outcomes(self) -> bool:
        return bool(self._outcomes)

    def cut(self, envs: Array) -> None:
        """Their episodes go no further, and have not ended."""
        kept = (steps.take(~np.isin(steps.envs, envs)) for steps in self._outcomes)
        self._outcomes = deque(steps for steps in kept if len(steps.envs))

    def act(self, envs: Array) -> Any:
        assert self.task is not None
        acted = self._actor.act(envs, self.task.command)
        columns = {"action": acted.action, "memory": acted.memory, "version": np.full(len(envs), self.task.version)}
        self._open.put(envs, acted.observation, acted.record, columns)
        return acted.env_action

    def record(self) -> tuple[Array, Array]:
        """As many outcomes as the task has room for. Returns the envs that go on, and those that have ended."""
        going, ended = [_NONE], [_NONE]
        while self.room and self._outcomes:
            if len((steps := self._outcomes.popleft()).envs) > self.room:
                self._outcomes.appendleft(steps.take(np.arange(self.room, len(steps.envs))))
                steps = steps.take(np.arange(self.room))
            is_over = self._record(steps)
            going.append(steps.envs[~is_over])
            ended.append(steps.envs[is_over])
        return np.concatenate(going), np.concatenate(ended)

    def report(self) -> Collected:
        """It ends the task. What is left of that is handed out again."""
        task, name, tallies, fragment = self.task, None, self._recorder.take_tallies(), self._recorder.pack()
        assert task is not None
        if fragment is not None:
            name = self._exchange.write(file_name("fragments", task.id, 0), fragment.to_bytes())
        steps, self.task, self.room = task.steps - self.room, None, 0
        episodes = tallies.get("episode_return", (0, 0))[1]
        return Collected(task=task.id, fragment=name, steps=steps, episodes=episodes, tallies=tallies)

    def _record(self, steps: Arrivals) -> Array:
        envs, recorder = steps.envs, self._recorder
        self._returns[envs] += steps.reward
        self.lengths[envs] += 1
        self._info.add(envs, steps.numbers)
        truncated = steps.truncated | (self.lengths[envs] == self._env.max_episode_steps)
        tickets, self.room = np.arange(len(envs)) - self.room, self.room - len(envs)
        observation, record, columns = self._open.take(envs)
        version = columns.pop("version")
        recorder.add_actions(observation, record, ticket=tickets, **columns)
        recorder.add_results(
            self._actor.observe(envs, steps.observation, first=False),
            ticket=tickets,
            stream=self._streams[envs],
            step=self._open.numbers[envs],
            version=version,
            reward=steps.reward,
            terminated=steps.terminated,
            truncated=truncated,
        )
        recorder.tally_info(self._env.info_keys, steps.numbers)
        is_over = steps.terminated | truncated
        if len(ended := envs[is_over]):
            recorder.tally_episodes(self._returns[ended], self.lengths[ended], self._info.finals(ended))
        return np.asarray(is_over)
