"""Runs a league's steps tasks: draws each game's opponent from the task's, and reports how the games ended."""

from collections import Counter, defaultdict

import numpy as np

from muster.collector.agent_steps import AgentStepsRunner
from muster.collector.env_set import EnvSet
from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player, SnapshotPlayer
from muster.collector.league.seating import Seating
from muster.collector.steps import Job
from muster.core.data.archive import Array
from muster.core.protocol.messages import Collected, Opponent, Record, StepsTask
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.exchange import Exchange
from muster.worker.service import WorkerSignals


class LeagueStepsRunner(AgentStepsRunner):
    """A member of the pool is in memory only while the task or an unfinished game needs it."""

    def __init__(
        self,
        experiment: Experiment,
        envs: EnvSet,
        seating: Seating,
        exchange: Exchange,
        signals: WorkerSignals,
        fixed: dict[str, Player],
    ) -> None:
        super().__init__(experiment, envs, seating, exchange, signals)
        self._policy, self._seating, self._fixed = experiment.policy, seating, fixed
        self._members: dict[str, SnapshotPlayer] = {}
        self._spare: list[SnapshotPlayer] = []
        """To load weights into one is far quicker than to build another."""
        self._opponents: list[Opponent] = []
        self._names: list[str | None] = [None] * len(envs)
        self._begun: Counter[str] = Counter()
        self._results: defaultdict[int, defaultdict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        """By the serial of the job whose action ended the game."""

    def drop_tasks(self) -> None:
        super().drop_tasks()
        self._results.clear()

    def _begin(self, task: StepsTask) -> None:
        wanted = {each.name: each.snapshot for each in task.opponents if each.snapshot}
        unused = [name for name, player in self._members.items() if not self._seating.is_playing(player)]
        self._spare += [self._members.pop(name) for name in unused if name not in wanted]
        for name in (name for name in wanted if name not in self._members):
            player = self._spare.pop() if self._spare else self._new_player()
            player.load(Snapshot.from_bytes(self._exchange.read(wanted[name]), wanted[name]))
            self._members[name] = player
        self._opponents, self._generator = task.opponents, np.random.default_rng(task.seed)
        super()._begin(task)

    def _new_player(self) -> SnapshotPlayer:
        spaces, samples = self._envs.spaces, self._policy.declaration.is_stochastic
        return SnapshotPlayer(self._policy, spaces, spaces, len(self._envs), samples=samples)

    def _take_resets(self, resets: Arrivals) -> None:
        ends = np.cumsum([each.share for each in self._opponents])
        picks = np.searchsorted(ends, self._generator.random(len(resets.envs)), side="right")
        for env, pick in zip(resets.envs.tolist(), picks.tolist(), strict=True):
            self._names[env] = name = self._opponents[pick].name if pick < len(ends) else None
            if name is None:
                self._seating.seat(env, None, 0)
            else:
                self._begun[name] += 1
                self._seating.seat(env, self._members.get(name) or self._fixed[name], self._begun[name] % 2)
        super()._take_resets(resets)

    def _observe(self, steps: Arrivals) -> Arrivals:
        return super()._observe(self._seating.own_side(steps))

    def _note_ends(self, job: Job, envs: Array) -> None:
        super()._note_ends(job, envs)
        for env in envs.tolist():
            if (name := self._names[env]) is not None:
                margin = self._seating.margin[env]
                self._results[job.serial][name]["wins" if margin > 0 else "losses" if margin < 0 else "draws"] += 1

    def _report(self, job: Job, *, done: bool) -> Collected:
        games = {name: Record(**counts) for name, counts in self._results.pop(job.serial, {}).items()}
        return super()._report(job, done=done).model_copy(update={"games": games})
