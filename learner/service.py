"""Runs learn tasks, first catching up from a checkpoint if this learner is new to the run or to its team.

Several learners all do the same here, except that only rank 0 publishes.
"""

import time
from collections.abc import Generator, Iterator
from dataclasses import replace

from muster.core.data.file_names import file_name
from muster.core.protocol.messages import (
    Checkpoint,
    Followed,
    Learned,
    LearnTask,
    Lesson,
    Result,
    Saved,
    SaveTask,
    Task,
)
from muster.core.system.errors import DamagedFile, NotFinite
from muster.learner.checkpoints import Checkpoints
from muster.learner.context import spaces_of_data
from muster.learner.outliers import LargestValue
from muster.learner.peers import Peers
from muster.learner.threads import IdleCores
from muster.learner.trainer import SKIPPED, Trainer
from muster.policy.runtime.device import choose_device
from muster.policy.runtime.experiment import Experiment
from muster.worker.service import Assignment, GaveUp

_CATCH_UP_SAVE_SECONDS = 2.0
"""Seconds between checkpoints while catching up, so that a learner that keeps being killed still gets there."""
_LEAST_SAVED_BYTES = 2**17
"""Collectors get a snapshot file of their own only if it is smaller than the whole by this much."""


class LearnerService:
    def __init__(self, assignment: Assignment, device: str | None = None, trainer: type[Trainer] = Trainer) -> None:
        self._trainer_type = trainer
        self._experiment = Experiment.parse(assignment.config)
        system = self._experiment.settings.system
        self._peers = Peers(
            assignment,
            choose_device(device or system.learner_device, "learner", assignment.signals.warn),
            system.heartbeat_timeout_seconds,
            compiles=getattr(self._experiment.policy.settings, "compile", False) is True,
        )
        self._assignment = assignment
        is_free = system.learners == 1 and not system.deterministic and assignment.coordinator_url is not None
        self._idle_cores = IdleCores() if system.tune_threads and is_free else None
        self._exchange, self._signals = assignment.exchange, assignment.signals
        self._checkpoints = Checkpoints(self._exchange, self._signals)
        self._trainer: Trainer | None = None
        self._latest: tuple[Lesson, int, dict[str, float], list[str]] | None = None
        self._job: Iterator[Result] | None = None
        self._largest = LargestValue()
        self.spaces = None
        if self._experiment.builds_no_env and not assignment.has_spaces:
            self.spaces = spaces_of_data(self._experiment.policy.settings)

    @property
    def wants_task(self) -> bool:
        return self._job is None

    def accept(self, task: Task) -> None:
        assert isinstance(task, LearnTask | SaveTask)
        self._checkpoints.confirm(task.newest_checkpoint)
        self._job = self._do(task)

    def work(self) -> list[Result]:
        assert self._job is not None
        try:
            with self._peers.explaining():
                result = next(self._job)
        except Exception as error:
            self._trainer = self._latest = None  # it may be half updated
            if isinstance(error, NotFinite):
                raise NotFinite(f"{error} {self._largest.advice()}") from None
            raise
        if result.done:
            self._job = None
        return [result]

    def drop_tasks(self) -> None:
        self._job = None

    def close(self) -> None:
        self._trainer = None
        self._peers.leave()

    def _do(self, task: LearnTask | SaveTask) -> Iterator[Result]:
        if self._peers.join(task):  # in a new team, all start from the same checkpoint
            self._trainer = self._latest = None
        yield from self._learn(task) if isinstance(task, LearnTask) else self._save(task)

    def _learn(self, task: LearnTask) -> Iterator[Result]:
        lesson, stopwatch, part = task.lesson, self._signals.stopwatch, 0
        if self._latest is None or self._latest[0] != lesson:  # a repeated lesson only lost its result
            part = yield from self._catch_up(task, lesson.version - 1)
            self._signals.activity = "learning"
            self._warn_of(self._learn_from(lesson))
        if not task.publishes:
            stopwatch.drain()  # the run's figures are those of one learner
            yield Followed(task=task.id)
            return
        assert self._latest is not None and self._trainer is not None
        _, updates, metrics, dropped = self._latest
        name, acting = self._publish(task.id)
        checkpoint = self._checkpoint(task.id) if task.checkpoint else None
        yield Learned(
            task=task.id,
            part=part,
            snapshot=name,
            acting=acting,
            updates=updates,
            prior_steps=self._trainer.prior_steps,
            metrics=metrics,
            dropped=dropped,
            checkpoint=checkpoint,
            seconds=stopwatch.drain(),
        )

    def _save(self, task: SaveTask) -> Iterator[Result]:
        part = yield from self._catch_up(task, task.version)
        if task.publishes:
            snapshot = self._publish(task.id)[0] if task.snapshot else None
            yield Saved(task=task.id, part=part, checkpoint=self._checkpoint(task.id), snapshot=snapshot)
        else:
            yield Followed(task=task.id)

    def _catch_up(self, task: LearnTask | SaveTask, version: int) -> Generator[Result, None, int]:
        """Reach this version, publishing nothing but checkpoints. Return how many of those it reported."""
        if self._trainer is not None and self._trainer.version == version:
            return 0
        self._signals.activity = "loading a checkpoint"
        recovery = self._assignment.recovery()
        self._trainer = self._latest = None  # two at once would need twice the memory

        def warn(text: str) -> None:
            self._signals.warn(text, topic=text)

        self._trainer = trainer = self._trainer_type(self._experiment, recovery.spaces, self._peers.device, warn)
        if (state := self._checkpoints.load_newest(recovery.checkpoints)) is not None:
            trainer.load(state)
        saves, saved_at, env_steps = 0, time.monotonic(), state["env_steps"] if state else 0
        problems: dict[str, str] = {}
        dropped_steps: dict[int, int] = {}
        """Steps lost in each redone version. They are reported with the checkpoint that makes their loss final."""
        for lesson in recovery.lessons:
            if trainer.version < lesson.version <= version:
                if self._signals.wrap_up:
                    raise GaveUp("stopped catching up")
                self._signals.activity = f"catching up: redoing version {lesson.version} of {version}"
                if lost := self._learn_from(lesson):
                    share = (lesson.env_steps - env_steps) / len(lesson.fragments)  # for a journal of format 2
                    dropped_steps[lesson.version] = round(sum(lesson.fragment_steps.get(name, share) for name in lost))
                    problems |= lost
                env_steps, is_last = lesson.env_steps, lesson.version == version
                is_due = bool(dropped_steps) if is_last else time.monotonic() - saved_at >= _CATCH_UP_SAVE_SECONDS
                if task.publishes and is_due:
                    checkpoint = self._checkpoint(task.id)
                    yield Saved(
                        task=task.id, part=saves, done=False, checkpoint=checkpoint, dropped_steps=dropped_steps
                    )
                    saves, saved_at, dropped_steps = saves + 1, time.monotonic(), {}
        self._warn_of(problems)
        if trainer.version != version:
            raise GaveUp("the run has moved past this task")
        return saves

    def _learn_from(self, lesson: Lesson) -> dict[str, str]:
        """Learn one lesson. Return what is wrong with each fragment that had to be dropped."""
        assert self._trainer is not None
        fragments, dropped = [], {}
        for name in lesson.fragments:
            try:
                fragments.append(self._trainer.read_fragment(self._exchange.read(name), name))
            except DamagedFile as error:
                dropped[name] = str(error)
        self._peers.agree(f"version {lesson.version}, dropping {', '.join(dropped) or 'no fragment'}")
        self._signals.stopwatch.lap("transfer")
        self._largest.note(lesson.version, fragments)
        if self._idle_cores is not None:
            self._idle_cores.adjust_threads()
        updates, metrics = self._trainer.learn(lesson, fragments)
        if any(name.startswith(SKIPPED) for name in metrics):
            self._signals.warn(
                f"From version {lesson.version} on, some updates had a NaN or infinite gradient, and were skipped. "
                f"{SKIPPED} in the metrics counts them. {self._largest.advice()}",
                topic=SKIPPED,
            )
        self._latest = (lesson, updates, metrics, list(dropped))
        self._signals.stopwatch.lap("learning")
        return dropped

    def _warn_of(self, problems: dict[str, str]) -> None:
        if problems:
            first, *others = problems.values()
            more = f", as are those of {len(others)} more fragments" if others else ""
            self._signals.warn(f"{first} Its steps are dropped{more}.")

    def _publish(self, task: str) -> tuple[str, str | None]:
        """Write the snapshot, and its part for collect mode if that is much smaller. Return the files' names."""
        assert self._trainer is not None
        snapshot = replace(self._trainer.snapshot(), provenance=self._assignment.provenance)
        name = self._exchange.write(file_name("snapshots", task, f"v{snapshot.version}"), snapshot.to_bytes())
        part, acting = self._trainer.for_collect_mode(snapshot), None
        if snapshot.nbytes - part.nbytes > max(_LEAST_SAVED_BYTES, snapshot.nbytes // 4):
            acting = self._exchange.write(file_name("snapshots", task, f"v{part.version}-acting"), part.to_bytes())
        self._signals.stopwatch.lap("transfer")
        return name, acting

    def _checkpoint(self, task: str) -> Checkpoint:
        assert self._trainer is not None
        self._signals.activity = "writing a checkpoint"
        checkpoint = self._checkpoints.save(task, self._trainer.dump())
        self._signals.stopwatch.lap("checkpoint")
        return checkpoint
