"""The collector of a run whose envs are external: it gives each its next order, for training or for an evaluation."""

import itertools
import queue
import time
from contextlib import suppress

import numpy as np
import torch

from muster.collector.envs.checks import Arrivals, check_declared_shapes
from muster.collector.external.evaluation import Evaluation
from muster.collector.external.server import Gone, Request, Simulators, reset_order
from muster.collector.info_metrics import InfoWarnings
from muster.collector.training import Training
from muster.core.data.archive import Array
from muster.core.http.token import simulator_key
from muster.core.protocol.messages import EpisodesTask, Result, StepsTask, Task
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.service import Assignment, GaveUp

_ASK_SECONDS, _QUIET_SECONDS, _REPORT_SECONDS = 0.02, 1.0, 10.0
"""How often it asks for steps during an evaluation; when a task without news is given back; and when any is."""
_PATIENCE_STEPS = 10_000
"""An evaluation waits for a training episode to end. After this many steps of the others, one is cut for it."""


class ExternalService:
    def __init__(self, assignment: Assignment, address: tuple[str, int] | None) -> None:
        if (seat := assignment.seat) is None or seat.rank is None:
            raise ConfigError("External simulators evaluate where they train, so this run has no use for --eval-only.")
        self._experiment = experiment = Experiment.parse(assignment.config).for_collector(assignment.signals.warn)
        self._env, self._exchange, self._signals = experiment.settings.env, assignment.exchange, assignment.signals
        self._seed, self._episodes = (
            derive_seed(experiment.settings.seed, "envs", seat.rank, seat.life),
            itertools.count(),
        )
        self._tasks: list[Task] = []
        self._evaluation: Evaluation | None = None
        self._requests: dict[int, Request] = {}
        """By env, of those that await an order."""
        self._to_act: set[int] = set()
        self._to_reset: set[int] = set()
        self._abandoned: set[int] = set()
        """Their episodes have been cut, and their next answers are not used."""
        self._steps_waited, self._looked_at = 0, 0.0
        self._warnings = InfoWarnings(self._env.info_keys, self._signals)

        def key() -> str | None:
            return (token := assignment.token()) and simulator_key(token)

        address = address or (self._env.host, self._env.port and self._env.port + seat.rank)
        self._simulators = Simulators(self._env, address, seat.envs, key)
        try:
            self._await_spaces(is_serial=assignment.coordinator_url is None)
            self._training = Training(experiment, self.spaces, seat.envs, self._seed, self._exchange)
            mode = experiment.policy.settings.eval.sample
            self._eval_actor = Actor(experiment.policy, "collect" if mode else "eval", self.spaces, seat.envs)
        except BaseException:
            self.close()
            raise

    def _await_spaces(self, *, is_serial: bool) -> None:
        self._signals.warn(f"Simulators dial {self._simulators.url}")
        self._signals.activity = self._describe
        while not self._simulators.has_spaces.wait(0.1):
            if self._signals.wrap_up or (is_serial and self._signals.stopping):
                raise GaveUp("stopped waiting for a simulator")
        self.spaces = self._simulators.spaces
        check_declared_shapes(self._env, self.spaces)

    @property
    def wants_task(self) -> bool:
        """Only while a simulator waits for orders, so that no batch is held up here."""
        self._signals.activity = self._describe
        self._receive(0)
        return self._training.task is None and not self._tasks and bool(self._requests)

    def accept(self, task: Task) -> None:
        self._tasks.append(task)

    def work(self) -> list[Result]:
        signals, training = self._signals, self._training
        signals.activity = self._describe
        while self._tasks:
            self._begin(self._tasks.pop())
        began = heard = time.monotonic()
        while True:
            self._give_orders()
            signals.stopwatch.lap("acting")
            results, now = list[Result](), time.monotonic()
            is_due = now - heard >= _QUIET_SECONDS or now - began >= _REPORT_SECONDS or signals.wrap_up
            if training.task is not None and (not training.room or is_due or signals.stopping):
                results.append(training.report())
                signals.stopwatch.lap("transfer")
            if self._evaluation is not None and (played := self._evaluation.result()) is not None:
                results, self._evaluation = [*results, played], None
            if results:
                return [results[0].model_copy(update={"seconds": signals.stopwatch.drain()}), *results[1:]]
            if signals.wrap_up:
                raise GaveUp("stopped playing episodes")
            if training.task is None and now - began >= (_QUIET_SECONDS if signals.stopping else _ASK_SECONDS):
                return []
            heard = time.monotonic() if self._receive(_ASK_SECONDS) else heard
            signals.stopwatch.lap("env")

    def drop_tasks(self) -> None:
        """Steps that were recorded for them are lost, so every episode starts afresh."""
        self._tasks, self._evaluation, self._training.task, self._training.room = [], None, None, 0
        self._abandon(np.arange(self._training.envs))

    def close(self) -> None:
        self._simulators.close(has_run_ended=self._signals.stopping and self._signals.wrap_up)

    def _begin(self, task: Task) -> None:
        if isinstance(task, StepsTask):
            self._training.begin(task)
            torch.default_generator.manual_seed(task.seed)
        else:
            assert isinstance(task, EpisodesTask)
            snapshot = Snapshot.from_bytes(self._exchange.read(task.snapshot), task.snapshot)
            self._evaluation, self._steps_waited = Evaluation(task, snapshot, self._eval_actor, self._experiment), 0
        self._signals.stopwatch.lap("transfer")

    def _receive(self, seconds: float) -> bool:
        """Whether anything came."""
        if time.monotonic() - self._looked_at >= _QUIET_SECONDS / 4:
            self._looked_at = time.monotonic()
            self._simulators.drop_silent()
        events = []
        with suppress(queue.Empty):
            events.append(self._simulators.events.get(timeout=seconds))
            while True:
                events.append(self._simulators.events.get_nowait())
        for event in events:
            if isinstance(event, Gone):
                self._signals.warn(event.notice)
                self._requests = {env: request for env, request in self._requests.items() if env not in event.envs}
                self._abandon(event.envs)
            else:
                self._take(event)
        return bool(events)

    def _abandon(self, envs: Array) -> None:
        self._training.cut(envs)
        if self._evaluation is not None:
            self._evaluation.cut(envs)
        self._to_act -= (cut := set(envs.tolist()))
        self._to_reset = (self._to_reset | cut) & self._requests.keys()
        self._abandoned |= cut

    def _take(self, request: Request) -> None:
        self._requests |= dict.fromkeys(request.envs.tolist(), request)
        self._to_reset.update(request.envs.tolist())
        evaluation, (resets, steps, names) = self._evaluation, request.answers
        if (found := self._sorted(request, resets, is_evaluation=False)) is not None:
            self._training.take_resets(found)
            self._go_on(found.envs)
        if (found := self._sorted(request, steps, is_evaluation=False)) is not None:
            self._training.take_steps(found)
            self._to_reset.difference_update(found.envs.tolist())
            self._steps_waited += len(found.envs)
        if evaluation and (found := self._sorted(request, resets, is_evaluation=True)) is not None:
            evaluation.take_resets(found)
            self._go_on(found.envs)
        if evaluation and (found := self._sorted(request, steps, is_evaluation=True)) is not None:
            self._go_on(found.envs[~evaluation.take_steps(found)])
        if steps is not None and self._env.info_keys:
            self._warnings.note_names(names, has_mask=True)
            self._warnings.note_numbers(steps.numbers, has_ended=bool((steps.terminated | steps.truncated).any()))

    def _sorted(self, request: Request, answers: Arrivals | None, *, is_evaluation: bool) -> Arrivals | None:
        """Those of one kind of episode, by this collector's numbers for their envs."""
        if answers is None:
            return None
        envs, playing = request.envs[answers.envs], self._evaluation.playing if self._evaluation else ()
        rows = [
            row
            for row, env in enumerate(envs.tolist())
            if (env in playing) == is_evaluation and env not in self._abandoned
        ]
        answers = answers._replace(envs=envs)
        return answers if len(rows) == len(envs) else answers.take(np.array(rows)) if rows else None

    def _go_on(self, envs: Array) -> None:
        self._to_reset.difference_update(envs.tolist())
        self._to_act.update(envs.tolist())

    def _give_orders(self) -> None:
        training, evaluation, is_stopping = self._training, self._evaluation, self._signals.stopping
        going, ended = training.record()
        self._to_act.update(going.tolist())
        self._to_reset.update(ended.tolist())
        playing = evaluation.playing if evaluation else {}
        if evaluation is not None and is_stopping:  # training is over, and its episodes give way
            self._abandon(np.array([env for env in self._requests if env not in playing], np.int64))
        elif evaluation is not None and not playing and self._steps_waited >= _PATIENCE_STEPS and self._to_act:
            self._abandon(np.array([min(self._to_act)]))

        for env in sorted(self._to_reset):
            if evaluation is not None and evaluation.wants_env:
                self._reset(env, reset_order(evaluation.begin(env), self._env.eval_controls, is_evaluation=True))
            elif training.task is not None and training.room:
                self._reset(env, reset_order(derive_seed(self._seed, next(self._episodes)), training.task.controls))
        for episodes, is_evaluation in ((evaluation, True), (training if training.room else None, False)):
            if episodes and (envs := sorted(env for env in self._to_act if (env in playing) == is_evaluation)):
                self._to_act.difference_update(envs)
                for env, action in zip(envs, episodes.act(np.array(envs)), strict=True):
                    self._requests.pop(env).order(env, {"action": action})
        for env in list(self._to_reset) if is_stopping else ():  # it rests, so that the others of its request go on
            if any(self._requests[env].orders.values()):
                self._to_reset.remove(env)
                self._requests.pop(env).order(env, {})

    def _reset(self, env: int, order: dict[str, object]) -> None:
        self._to_reset.remove(env)
        self._abandoned.discard(env)
        self._requests.pop(env).order(env, {"reset": order})

    def _describe(self) -> str:
        count, url = len(self._simulators), self._simulators.url
        return (
            f"serving {count} simulator{'s' * (count > 1)} at {url}" if count else f"waiting for a simulator at {url}"
        )
