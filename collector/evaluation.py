"""Scores a snapshot, during a run and after it."""

from collections.abc import Sequence

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.episodes import Episodes, play
from muster.collector.league.matches import Matches
from muster.collector.league.players import Player
from muster.collector.league.seating import Seating
from muster.collector.league.sides import find_sides
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seeded
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.group_actor import GroupActor, actor_for
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.service import WorkerSignals


class Evaluator:
    def __init__(self, experiment: Experiment, spaces: Spaces, envs: int, opponents: dict[str, Player]) -> None:
        policy = self._policy = experiment.policy
        self._settings, self._opponents = policy.settings.eval, opponents
        metric, _, group = self._settings.score.removeprefix("-").partition("/")
        if metric == "eval_return" and group and group not in spaces.groups:
            raise ConfigError(f"policy.eval.score: {group!r} is not among the env's groups, {list(spaces.groups)}.")
        actor = actor_for(policy, "collect" if self._settings.sample else "eval", spaces, envs)
        actor.try_once(policy.sampling_command(0, 0) if self._settings.sample else {})
        self._actor: Actor | GroupActor | Seating = actor
        if opponents:
            sides = find_sides(spaces, experiment.settings.league)
            assert isinstance(actor, GroupActor)
            self._actor = Seating(actor, spaces, sides, envs)

    def play(self, snapshot: Snapshot, envs: EnvSet, seeds: Sequence[int], signals: WorkerSignals) -> Episodes:
        actor, limit = self._actor, self._settings.max_episode_steps
        actor.load(snapshot)
        command = self._policy.sampling_command(snapshot.env_steps, snapshot.version) if self._settings.sample else {}

        def sample(acting: Array, episodes: Array, steps: Array) -> list[object]:
            """One env at a time, so that an episode's draws follow from its seed, whatever else is being played."""
            actions: list[object] = []
            for env, episode, step in zip(acting.tolist(), episodes.tolist(), steps.tolist(), strict=True):
                with seeded(derive_seed(seeds[episode], "action", step)):
                    actions += actor.act(np.array([env]), command).env_action
            return actions

        if not isinstance(actor, Seating):
            return play(actor, envs, seeds, signals, limit, sample if self._settings.sample else None)
        matches = Matches(actor, self._opponents, len(seeds))
        episodes = play(actor, envs, seeds, signals, limit, sample, matches)
        return episodes._replace(tallies=episodes.tallies | matches.tallies(episodes.returns))
