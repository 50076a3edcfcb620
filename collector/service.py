"""Gives a collector's tasks to its training envs or to its evaluation envs."""

import time
from contextlib import ExitStack, closing
from functools import partial

from muster.collector.actor import Actor
from muster.collector.env_set import EnvSet, env_factory
from muster.collector.envs.checks import check_declared_shapes
from muster.collector.envs.generators import seed_generators
from muster.collector.episodes import Turns
from muster.collector.evaluation import Evaluator
from muster.collector.external.rows import ExternalEnvs
from muster.collector.generation import play_generation
from muster.collector.league.players import Player, fixed_player
from muster.collector.league.sides import find_sides
from muster.collector.league.training import LeagueActor
from muster.collector.rollout import Rollout
from muster.collector.rows import Rows
from muster.collector.vector.envs import VectorRows
from muster.core.data.opponents import FixedOpponent
from muster.core.protocol.messages import EpisodesTask, Result, StepsTask, Task
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import read_snapshot
from muster.policy.settings import EXPERIENCE
from muster.worker.service import Assignment
from muster.worker.slot import EnvMode

_ASK_SECONDS = 0.02
"""How often a collector asks for a training task, while it evaluates on envs that training shares."""


class CollectorService:
    def __init__(self, assignment: Assignment, address: tuple[str, int] | None = None) -> None:
        """Build the envs and try the policy. `address` is where external simulators dial, if not the config's."""
        assert assignment.seat is not None
        self._assignment, self._seat, self._signals = assignment, assignment.seat, assignment.signals
        self._experiment = experiment = Experiment.parse(assignment.config).for_collector(assignment.signals.warn)
        self._seed = derive_seed(experiment.settings.seed, "envs", str(self._seat.rank), self._seat.life)
        if sources := experiment.policy.settings.sources.get(EXPERIENCE):  # whose episodes it is not to play again
            self._seed = derive_seed(self._seed, "after", len(sources))
        self._read = partial(read_snapshot, assignment.exchange.read)
        self._rollout: Rollout | None = None
        self._episodes: Turns[Result] | None = None
        """The task of whole episodes that is being played."""
        self._eval_rows: Rows | None = None
        seed_generators(self._seed)
        with ExitStack() as self._open:
            self._rows = self._first_rows(address)
            self.spaces, self._signals.time_limit = self._rows.spaces, self._rows.time_limit
            check_declared_shapes(experiment.settings.env, self.spaces)
            self._set_up_modes()
            self._open = self._open.pop_all()

    @property
    def wants_task(self) -> bool:
        self._signals.activity = self._rows.describe_wait
        has_room = self._rollout is None or self._rollout.wants_task
        return has_room and (self._episodes is None or self._rows.is_shared) and self._rows.is_attended

    def accept(self, task: Task) -> None:
        if isinstance(task, StepsTask):
            assert self._rollout is not None
            self._rollout.accept(task)
            return
        assert isinstance(task, EpisodesTask)
        if task.kind == "evaluation":
            self._episodes = self._evaluate(task)
        else:
            env = self._experiment.settings.env
            self._episodes = play_generation(task, self._actor, self._rows, env, self._assignment)

    def work(self) -> list[Result]:
        self._signals.activity = self._rows.describe_wait
        rollout, is_shared = self._rollout, self._rows.is_shared
        began = time.monotonic()
        while True:
            if rollout is not None and (rollout.has_task or is_shared):
                reports = rollout.advance()
                if reports is not None:
                    return reports
            if self._episodes is None:
                continue
            try:
                next(self._episodes)
            except StopIteration as played:
                self._episodes = None
                return [played.value]
            if is_shared and rollout and not rollout.has_task:
                # A run that is stopping has no training tasks, but a serial one still needs the turn back.
                ask_seconds = 1.0 if self._signals.stopping else _ASK_SECONDS
                if time.monotonic() - began > ask_seconds:
                    return []

    def drop_tasks(self) -> None:
        if self._episodes is not None:
            self._episodes.close()
            self._episodes = None
        if self._rollout is not None:
            self._rollout.drop_tasks()

    def close(self) -> None:
        self._open.close()

    def _first_rows(self, address: tuple[str, int] | None) -> Rows:
        """Build the training envs, or those for evaluation in a collector that does nothing else."""
        experiment, seat = self._experiment, self._seat
        if experiment.settings.env.is_external:
            external = ExternalEnvs(experiment, self._assignment, address, self._seed)
            self._open.callback(external.close)
            external.await_spaces()
            self._eval_rows = external.evaluation
            return external.training
        if address is not None:
            raise ConfigError("--listen is for a run with env.manager='external'.")
        if seat.envs:
            return self._build_rows("collect", seat.slots[: seat.envs])
        if not seat.eval_envs:
            raise ConfigError("This collector is --eval-only, but policy.eval.every_steps is None.")
        self._eval_rows = self._build_rows("eval", seat.slots)
        return self._eval_rows

    def _build_rows(self, mode: EnvMode, indices: range) -> Rows:
        """Build envs for a mode. A vector env that plays whole episodes by seed is built once for each row."""
        experiment, assignment = self._experiment, self._assignment
        factory, seed = env_factory(experiment, assignment.source, mode), derive_seed(self._seed, mode)
        rows: Rows
        if mode == "collect" and experiment.settings.env.is_vector and experiment.policy.pacing.unit.has_steps:
            rows = VectorRows(factory, indices, seed, assignment.workspace, self._signals)
        else:
            workspace, lock_step = assignment.workspace, experiment.settings.system.deterministic
            rows = EnvSet(
                factory, indices, mode, seed=seed, workspace=workspace, signals=self._signals, lock_step=lock_step
            )
        return self._open.enter_context(closing(rows))

    def _set_up_modes(self) -> None:
        """Build the actor and the evaluator. Both act once now, so that a bad policy cannot stop a run halfway."""
        experiment, rows, spaces = self._experiment, self._rows, self.spaces
        policy, league = experiment.policy, experiment.settings.league
        if self._seat.envs:
            if league is None:
                self._actor = Actor(policy, "collect", spaces, len(rows), in_arrays=rows.steps_together)
            else:
                fixed = self._players(experiment.league_opponents, len(rows))
                self._actor = LeagueActor(policy, spaces, len(rows), find_sides(spaces, league), fixed)
            self._actor.try_once(policy.command(Counters(env_steps=0, version=0)))
            if policy.pacing.unit.has_steps:
                seed = derive_seed(self._seed, "collect")
                self._rollout = Rollout(experiment, rows, self._actor, seed, self._assignment)
        eval_envs = max(1, self._seat.eval_envs)
        opponents = self._players(experiment.eval_opponents, eval_envs)
        self._evaluator = Evaluator(experiment, spaces, eval_envs, opponents, self._signals)

    def _players(self, opponents: dict[str, FixedOpponent], envs: int) -> dict[str, Player]:
        return {
            name: fixed_player(each, self.spaces, envs, lambda each: self._read(each.copy), self._assignment.config)
            for name, each in opponents.items()
        }

    def _evaluate(self, task: EpisodesTask) -> Turns[Result]:
        if self._eval_rows is None:
            self._eval_rows = self._build_rows("eval", self._seat.slots[self._seat.envs :])
            if found := self._eval_rows.spaces.differences(self.spaces):
                raise ConfigError(f"env.eval_kwargs: the evaluation envs have other spaces: {found}.")
        played = yield from self._evaluator.do(task, self._eval_rows, self._read)
        return played.model_copy(update={"seconds": self._signals.stopwatch.drain()})
