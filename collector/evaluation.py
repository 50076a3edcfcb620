"""Scores a snapshot, during a run and after it."""

from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, pstdev

import numpy as np

from muster.collector.actor import Actor
from muster.collector.envs.failures import STEPS_FOR_A_FAILURE
from muster.collector.episodes import EpisodePlayer, Episodes, Turns
from muster.collector.league.matches import Matches
from muster.collector.league.players import Player, member_player
from muster.collector.league.sides import find_sides
from muster.collector.rows import Rows
from muster.collector.tally import add_columns, finite_column
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command, EpisodesTask, Played, WorstMatch
from muster.core.system.errors import ConfigError, Fatal
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seeded
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.state import ModeName
from muster.worker.service import WorkerSignals


class Evaluator:
    def __init__(
        self, experiment: Experiment, spaces: Spaces, envs: int, opponents: dict[str, Player], signals: WorkerSignals
    ) -> None:
        policy = experiment.policy
        self._experiment, self._settings = experiment, policy.settings.eval
        self._opponents, self._signals = opponents, signals
        self._budget: int | None = None
        """The most steps in one round of the current task's seeds."""
        self._new_member = partial(member_player, policy, spaces, envs)
        metric, _, group = self._settings.score.removeprefix("-").partition("/")
        if metric == "eval_return" and group and group not in spaces.groups:
            raise ConfigError(f"policy.eval.score: {group!r} is not among the env's groups, {list(spaces.groups)}.")
        mode: ModeName = "collect" if self._settings.sample else "eval"
        if opponents:
            self._actor: Actor = Matches(policy, mode, spaces, envs, find_sides(spaces, experiment.settings.league))
        else:
            self._actor = Actor(policy, mode, spaces, envs)
        self._actor.try_once(policy.sampling_command(0, 0) if self._settings.sample else {})

    def do(self, task: EpisodesTask, rows: Rows, read: Callable[[str], Snapshot]) -> Turns[Played]:
        """Play an evaluation task. In a league, the version and its rival also play the members that the task names."""
        snapshot = read(task.snapshot)
        self._signals.stopwatch.lap("transfer")
        rounds = 1 + bool(task.members) + bool(task.rival)
        self._budget = task.max_steps and task.max_steps // rounds
        played = yield from self.score(snapshot, rows, task.seeds, task.lowest_return)
        if fmean(played.lengths) < STEPS_FOR_A_FAILURE:  # or else the failures may be rare, in long episodes
            self.refuse_if_all_failed(played)
        members: dict[str, Player] = {}
        for name in task.members:
            members[name] = player = self._new_member()
            player.load(read(name))
        worst = []
        if members:
            worst.append((yield from self._worst_match(snapshot, rows, task.seeds, members)))
        if members and task.rival:
            worst.append((yield from self._worst_match(read(task.rival), rows, task.seeds, members)))
        return played.model_copy(update={"task": task.id, "worst_matches": worst})

    def score(
        self, snapshot: Snapshot, rows: Rows, seeds: Sequence[int], lowest_return: float | None = None
    ) -> Turns[Played]:
        """Play the seeds. A failed episode counts as the worst, which for its return includes `lowest_return`."""
        full_round = 2 * len(self._opponents)
        if full_round and len(seeds) % full_round:
            self._signals.warn(
                f"{len(seeds)} games cannot be shared out evenly over both seats against each opponent, so some count "
                f"for more. That takes a multiple of {full_round}.",
                topic="uneven games",
            )
        episodes = yield from self._play(snapshot, rows, seeds, self._opponents)
        failed = np.array(seeds)[episodes.is_failed].tolist()
        episodes.count_failed_as_worst("eval_return", min, [] if lowest_return is None else [lowest_return])
        if isinstance(self._actor, Matches):
            episodes.columns |= self._actor.columns(episodes.columns["eval_return"][0], episodes.is_failed)
        for key in self._experiment.policy.settings.constraints:
            costs = episodes.columns[f"eval_info/{key}"][0]
            episodes.columns[f"eval_cost/{key}"] = finite_column(costs)
            episodes.columns[f"eval_cost_std/{key}"] = finite_column(costs.std(keepdims=True))
        name = self._settings.score.removeprefix("-")
        if failed and name in episodes.columns:
            is_higher_better = name == self._settings.score  # then a failure counts as 0 at most, as in a success rate
            episodes.count_failed_as_worst(name, *((min, [0.0]) if is_higher_better else (max, [])))
        returns, lengths = (episodes.columns.pop(name)[0].tolist() for name in ("eval_return", "eval_length"))
        return Played(
            task="",
            returns=returns,
            lengths=lengths,
            cut=int(episodes.is_cut.sum()),
            longest_episode=episodes.longest,
            failed_seeds=failed,
            tallies=add_columns({}, episodes.columns),
        )

    def refuse_if_all_failed(self, played: Played) -> None:
        if len(played.failed_seeds) == len(played.returns):
            is_set = self._experiment.settings.env.failure_reward is not None
            advice = "" if is_set else "\nTo score a step that fails, and learn from it, set env.failure_reward."
            raise Fatal(f"Every evaluation episode failed twice. {self._signals.last_env_failure}{advice}")

    def _worst_match(
        self, snapshot: Snapshot, rows: Rows, seeds: Sequence[int], members: dict[str, Player]
    ) -> Turns[WorstMatch]:
        episodes = yield from self._play(snapshot, rows, seeds, members)
        assert isinstance(self._actor, Matches)
        episodes.columns |= self._actor.columns(episodes.columns["eval_return"][0], episodes.is_failed)
        matches = []
        for name in members:
            episodes.count_failed_as_worst(f"eval_against/{name}", min)
            sums, counts = episodes.columns[f"eval_against/{name}"]
            if returns := (sums[counts > 0] / counts[counts > 0]).tolist():
                matches.append(WorstMatch(mean=fmean(returns), error=pstdev(returns) / len(returns) ** 0.5))
        return min(matches, key=lambda match: match.mean)

    def _play(
        self, snapshot: Snapshot, rows: Rows, seeds: Sequence[int], opponents: dict[str, Player]
    ) -> Turns[Episodes]:
        actor, policy, samples = self._actor, self._experiment.policy, self._settings.sample
        actor.load(snapshot)
        command = policy.sampling_command(snapshot.env_steps, snapshot.version) if samples else {}

        def act(envs: Array, episodes: Array, steps: Array) -> list[object]:
            if not samples and not opponents:
                return list(actor.act(envs, command).for_envs)
            own_seeds = [seeds[episode] for episode in episodes.tolist()]
            return [_draw(actor, command, *each) for each in zip(envs.tolist(), own_seeds, steps.tolist(), strict=True)]

        if isinstance(actor, Matches):
            actor.schedule(opponents, len(seeds))
        player = EpisodePlayer(actor, rows, self._experiment.settings.env, self._signals, act)
        return (yield from player.play(seeds, self._settings.max_episode_steps, self._budget, is_evaluation=True))


def _draw(actor: Actor, command: Command, env: int, seed: int, step: int) -> object:
    """Act for one env, so that an episode's random draws follow from its seed, whatever else is being played."""
    with seeded(derive_seed(seed, "action", step)):
        return actor.act(np.array([env]), command).for_envs[0]
