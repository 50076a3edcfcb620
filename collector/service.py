"""Gives a collector's tasks to its training envs or to its evaluation envs."""

from contextlib import ExitStack, closing

from muster.collector.agent_steps import AgentStepsRunner
from muster.collector.env_set import EnvSet, env_factory
from muster.collector.envs.generators import seed_generators
from muster.collector.evaluation import Evaluator
from muster.collector.generation import play_generation
from muster.collector.league.players import Player, fixed_player
from muster.collector.league.seating import Seating
from muster.collector.league.sides import find_sides
from muster.collector.league.steps import LeagueStepsRunner
from muster.collector.steps import StepsRunner
from muster.collector.training import Training
from muster.collector.vector.envs import VectorEnvs
from muster.collector.vector.steps import VectorStepsRunner
from muster.core.data.opponents import FixedOpponent
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import EpisodesTask, Played, Result, StepsTask, Task
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.group_actor import GroupActor, actor_for
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.service import Assignment
from muster.worker.slot import EnvMode


class CollectorService:
    def __init__(self, assignment: Assignment) -> None:
        assert assignment.seat is not None
        self._assignment, self._seat = assignment, assignment.seat
        self._experiment = experiment = Experiment.parse(assignment.config).for_collector(assignment.signals.warn)
        self._seed = derive_seed(experiment.settings.seed, "envs", str(self._seat.rank), self._seat.life)
        self._episodes: EpisodesTask | None = None
        self._eval_envs: EnvSet | None = None
        self._steps: StepsRunner | VectorStepsRunner | None = None
        self._open = ExitStack()
        seed_generators(self._seed)
        try:
            self._set_up()
        except BaseException:
            self.close()
            raise

    def _set_up(self) -> None:
        """Both modes act once before the collector calls itself ready, so a bad policy stops no run halfway."""
        seat, experiment, policy = self._seat, self._experiment, self._experiment.policy
        envs: EnvSet | VectorEnvs
        if seat.envs and experiment.settings.env.is_vector:
            envs = self._set_up_vector(seat.slots[: seat.envs])
        elif seat.envs:
            envs = self._build_envs("collect", seat.slots[: seat.envs])
            actor = actor_for(policy, "collect", envs.spaces, seat.envs)
            actor.try_once(policy.command(Counters(env_steps=0, version=0)))
            self._envs, self._actor = envs, actor
            if policy.pacing.unit.has_steps:
                self._steps = self._runner(envs, actor)
        elif seat.eval_envs:
            envs = self._eval_envs = self._build_envs("eval", seat.slots)
        else:
            raise ConfigError("This collector is --eval-only, but policy.eval.every_steps is None.")
        self.spaces = envs.spaces
        opponents = self._players(experiment.eval_opponents, self.spaces, eval_envs := max(1, seat.eval_envs))
        self._evaluator = Evaluator(experiment, self.spaces, eval_envs, opponents)

    def _set_up_vector(self, indices: range) -> VectorEnvs:
        experiment, assignment, seed = self._experiment, self._assignment, derive_seed(self._seed, "collect")
        factory = env_factory(experiment, assignment.source, "collect")
        envs = VectorEnvs(factory, indices, seed, assignment.workspace, assignment.signals)
        self._open.enter_context(closing(envs))
        training = Training(experiment, envs.spaces, len(indices), seed, assignment.exchange)
        self._steps = VectorStepsRunner(experiment, envs, training, assignment.signals)
        return envs

    def _runner(self, envs: EnvSet, actor: Actor | GroupActor) -> StepsRunner:
        experiment, exchange, signals = self._experiment, self._assignment.exchange, self._assignment.signals
        if isinstance(actor, Actor):
            return StepsRunner(experiment, envs, actor, exchange, signals)
        if (league := experiment.settings.league) is None:
            return AgentStepsRunner(experiment, envs, actor, exchange, signals)
        seating = Seating(actor, envs.spaces, find_sides(envs.spaces, league), len(envs))
        fixed = self._players(experiment.league_opponents, envs.spaces, len(envs))
        return LeagueStepsRunner(experiment, envs, seating, exchange, signals, fixed)

    def _players(self, opponents: dict[str, FixedOpponent], spaces: Spaces, envs: int) -> dict[str, Player]:
        def read(opponent: FixedOpponent) -> Snapshot:
            return Snapshot.from_bytes(self._assignment.exchange.read(opponent.copy), opponent.copy)

        local = self._assignment.config
        return {name: fixed_player(each, spaces, envs, read, local) for name, each in opponents.items()}

    @property
    def wants_task(self) -> bool:
        return self._episodes is None and (self._steps is None or self._steps.wants_task)

    def accept(self, task: Task) -> None:
        if isinstance(task, EpisodesTask):
            self._episodes = task
        else:
            assert isinstance(task, StepsTask) and self._steps is not None
            self._steps.accept(task)

    def work(self) -> list[Result]:
        if (task := self._episodes) is not None:
            result = self._evaluate(task) if task.kind == "evaluation" else self._play_share(task)
            self._episodes = None
            return [result]
        assert self._steps is not None
        return self._steps.work()

    def drop_tasks(self) -> None:
        self._episodes = None
        if self._steps is not None:
            self._steps.drop_tasks()

    def close(self) -> None:
        self._open.close()

    def _evaluate(self, task: EpisodesTask) -> Played:
        signals = self._assignment.signals
        if self._eval_envs is None:
            self._eval_envs = self._build_envs("eval", self._seat.slots[self._seat.envs :])
            if found := self._eval_envs.spaces.differences(self.spaces):
                raise ConfigError(f"env.eval_kwargs: the evaluation envs have other spaces: {found}.")
        episodes = self._evaluator.play(self._snapshot(task), self._eval_envs, task.seeds, signals)
        return Played(task=task.id, seconds=signals.stopwatch.drain(), **episodes._asdict())

    def _play_share(self, task: EpisodesTask) -> Result:
        assignment = self._assignment
        assert isinstance(self._actor, Actor)
        self._actor.load(self._snapshot(task))
        return play_generation(task, self._actor, self._envs, assignment.exchange, assignment.signals)

    def _snapshot(self, task: EpisodesTask) -> Snapshot:
        snapshot = Snapshot.from_bytes(self._assignment.exchange.read(task.snapshot), task.snapshot)
        self._assignment.signals.stopwatch.lap("transfer")
        return snapshot

    def _build_envs(self, mode: EnvMode, indices: range) -> EnvSet:
        assignment, settings = self._assignment, self._experiment.settings
        envs = EnvSet(
            env_factory(self._experiment, assignment.source, mode),
            indices,
            mode,
            seed=derive_seed(self._seed, mode),
            workspace=assignment.workspace,
            signals=assignment.signals,
            lock_step=settings.system.deterministic,
        )
        return self._open.enter_context(closing(envs))
