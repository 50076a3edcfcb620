"""An evaluation on external envs, which play its episodes between their training episodes."""

from collections import deque
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.episodes import seeded_actions
from muster.collector.info_metrics import InfoMeans
from muster.core.data.archive import Array
from muster.core.protocol.messages import EpisodesTask, Played
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.env_factory import longest_episode


class Evaluation:
    def __init__(self, task: EpisodesTask, snapshot: Snapshot, actor: Actor, experiment: Experiment) -> None:
        env, self._settings = experiment.settings.env, experiment.policy.settings.eval
        self._task, self._actor, self._at_once = task, actor, experiment.eval_envs
        self._command = experiment.policy.sampling_command(snapshot.env_steps, snapshot.version)
        self._limit = env.max_episode_steps
        self._cut_at = self._settings.max_episode_steps or longest_episode(env.max_episode_steps)
        self._waiting, self.playing = deque(range(len(task.seeds))), dict[int, int]()
        self._returns, self._lengths, self._cut = np.zeros(len(task.seeds)), np.zeros(len(task.seeds), np.int64), 0
        self._info = InfoMeans(env.info_keys, (), len(task.seeds), is_evaluation=True)
        actor.load(snapshot)

    @property
    def wants_env(self) -> bool:
        return bool(self._waiting) and len(self.playing) < self._at_once

    def begin(self, env: int) -> int:
        """Returns the seed."""
        self.playing[env] = episode = self._waiting.popleft()
        self._returns[episode] = self._lengths[episode] = 0
        self._info.clear(episode)
        return self._task.seeds[episode]

    def cut(self, envs: Array) -> None:
        """Their episodes are played again from the start."""
        self._waiting += [self.playing.pop(env) for env in envs.tolist() if env in self.playing]

    def take_resets(self, resets: Arrivals) -> None:
        self._actor.observe(resets.envs, resets.observation, first=True)

    def take_steps(self, steps: Arrivals) -> Array:
        """Returns whether each episode is over."""
        episodes = [self.playing[env] for env in steps.envs.tolist()]
        self._actor.observe(steps.envs, steps.observation, first=False)
        self._returns[episodes] += steps.reward
        self._lengths[episodes] += 1
        self._info.add(np.array(episodes), steps.numbers)
        has_ended = steps.terminated | steps.truncated | (self._lengths[episodes] == self._limit)
        is_over: Array = has_ended | (self._lengths[episodes] >= self._cut_at)
        self._cut += int(np.count_nonzero(is_over & ~has_ended))
        for env in steps.envs[is_over].tolist():
            del self.playing[env]
        return is_over

    def act(self, envs: Array) -> list[Any]:
        if not self._settings.sample:
            return self._actor.act(envs, {}).env_action
        episodes = np.array([self.playing[env] for env in envs.tolist()])
        return seeded_actions(self._actor, self._command, self._task.seeds, envs, episodes, self._lengths[episodes])

    def result(self) -> Played | None:
        if self._waiting or self.playing:
            return None
        returns, lengths, tallies = self._returns.tolist(), self._lengths.tolist(), self._info.tallies()
        return Played(task=self._task.id, returns=returns, lengths=lengths, cut=self._cut, tallies=tallies)
