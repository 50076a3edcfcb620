"""Scores a snapshot, during a run and after it."""

from collections.abc import Sequence

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.episodes import Episodes, play
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seeded
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.group_actor import actor_for
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.service import WorkerSignals


class Evaluator:
    def __init__(self, policy: ConfiguredPolicy, spaces: Spaces, envs: int) -> None:
        self._policy, self._settings = policy, policy.settings.eval
        metric, _, group = self._settings.score.removeprefix("-").partition("/")
        if metric == "eval_return" and group and group not in spaces.groups:
            raise ConfigError(f"policy.eval.score: {group!r} is not among the env's groups, {list(spaces.groups)}.")
        self._actor = actor_for(policy, "collect" if self._settings.sample else "eval", spaces, envs)
        self._actor.try_once(policy.sampling_command(0, 0) if self._settings.sample else {})

    def play(self, snapshot: Snapshot, envs: EnvSet, seeds: Sequence[int], signals: WorkerSignals) -> Episodes:
        self._actor.load(snapshot)
        if not self._settings.sample:
            return play(self._actor, envs, seeds, signals, self._settings.max_episode_steps)
        command = self._policy.sampling_command(snapshot.env_steps, snapshot.version)

        def sample(acting: Array, episodes: Array, steps: Array) -> list[object]:
            """One env at a time, so that an episode's draws follow from its seed, whatever else is being played."""
            actions: list[object] = []
            for env, episode, step in zip(acting.tolist(), episodes.tolist(), steps.tolist(), strict=True):
                with seeded(derive_seed(seeds[episode], "action", step)):
                    actions += self._actor.act(np.array([env]), command).env_action
            return actions

        return play(self._actor, envs, seeds, signals, self._settings.max_episode_steps, sample)
