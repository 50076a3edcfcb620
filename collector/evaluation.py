"""Scores a snapshot, during a run and after it."""

from collections.abc import Sequence
from functools import partial

from muster.collector.env_set import EnvSet
from muster.collector.episodes import Episodes, play, seeded_actions
from muster.collector.league.matches import Matches
from muster.collector.league.players import Player
from muster.collector.league.seating import Seating
from muster.collector.league.sides import find_sides
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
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
        sample = partial(seeded_actions, actor, command, seeds)
        if not isinstance(actor, Seating):
            return play(actor, envs, seeds, signals, limit, sample if self._settings.sample else None)
        if len(seeds) % (turn := 2 * len(self._opponents)):
            signals.warn(
                f"{len(seeds)} games cannot be shared out evenly over both seats against each opponent, so some count "
                f"for more. That takes a multiple of {turn}.",
                topic="uneven games",
            )
        matches = Matches(actor, self._opponents, len(seeds))
        episodes = play(actor, envs, seeds, signals, limit, sample, matches)
        return episodes._replace(tallies=episodes.tallies | matches.tallies(episodes.returns))
