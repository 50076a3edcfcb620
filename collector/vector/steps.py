"""Runs steps tasks on a vector env. All rows step together, and what a task has no room for goes to the next."""

import math
import time

import numpy as np

from muster.collector.steps import REPORT_SECONDS
from muster.collector.training import Training
from muster.collector.vector.envs import VectorEnvs
from muster.core.protocol.messages import Result, StepsTask
from muster.core.system.errors import ConfigError
from muster.policy.runtime.experiment import Experiment
from muster.worker.env_factory import longest_episode
from muster.worker.service import WorkerSignals


class VectorStepsRunner:
    def __init__(self, experiment: Experiment, envs: VectorEnvs, training: Training, signals: WorkerSignals) -> None:
        self._settings, self._envs, self._training, self._signals = experiment.settings, envs, training, signals
        self._task: StepsTask | None = None
        self._rows = np.arange(training.envs)
        self._ended = self._rows[:0]

    @property
    def wants_task(self) -> bool:
        return self._task is None

    def accept(self, task: StepsTask) -> None:
        self._task = task

    def drop_tasks(self) -> None:
        """An error may have struck anywhere in a step, so the env starts afresh."""
        if self._training.task is not None:
            self._training.task = None
            self._training.cut(self._rows)
            self._envs.close()
        self._task = None

    def work(self) -> list[Result]:
        training, signals = self._training, self._signals
        assert self._task is not None
        training.begin(self._task)
        self._envs.set_controls(self._task.controls)
        signals.stopwatch.lap("transfer")
        signals.activity = self._envs.describe_wait
        report_at = math.inf if self._settings.system.deterministic else time.monotonic() + REPORT_SECONDS
        while training.room and not (signals.wrap_up or signals.stopping) and time.monotonic() < report_at:
            if not training.has_outcomes:
                self._step()
            self._ended = np.append(self._ended, training.record()[1])
        signals.stopwatch.lap("acting")
        if self._settings.stop.waits_for_episodes:
            self._refuse_endless()
        result, self._task = training.report(), None
        signals.stopwatch.lap("transfer")
        return [result.model_copy(update={"seconds": signals.stopwatch.drain()})]

    def _step(self) -> None:
        """Rows that are being reset get an action too, which keeps the policy's batch at one size."""
        training, stopwatch = self._training, self._signals.stopwatch
        stopwatch.lap("acting")
        resets, self._ended = self._envs.reset(self._ended), self._rows[:0]
        stopwatch.lap("env")
        if resets is not None:
            training.take_resets(resets)
        actions = training.act(self._rows)
        stopwatch.lap("acting")
        steps = self._envs.step(actions)
        stopwatch.lap("env")
        if steps is not None:
            training.take_steps(steps)

    def _refuse_endless(self) -> None:
        if self._training.lengths.min() > (longest := longest_episode(self._settings.env.max_episode_steps)):
            raise ConfigError(
                f"stop.episodes: no episode of the vector env has ended in {longest:,} steps, and its rows cannot be "
                "cut from outside. Have it truncate them, or add stop.env_steps or stop.seconds."
            )
