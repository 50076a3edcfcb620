"""The envs of external simulators as two sets of `Rows`: evaluation borrows its envs from training."""

import itertools
import queue
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.envs.failed_steps import FailedSteps
from muster.collector.envs.failures import Failures
from muster.collector.envs.gym_adapter import Crash
from muster.collector.external.server import Gone, Request, Simulators, reset_call
from muster.collector.info_warnings import InfoWarnings
from muster.collector.rows import News, Rows
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.http.token import simulator_key
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.experiment import Experiment
from muster.worker.service import Assignment, GaveUp, WorkerSignals

_RECEIVE_SECONDS, _SILENCE_CHECK_SECONDS = 0.02, 0.25
_PATIENCE_STEPS = 10_000
"""How many training steps an evaluation waits for a free env, before a training episode is cut for it."""


class ExternalEnvs:
    """Passes calls to the simulators as the replies to their requests, and their answers to whoever made the calls."""

    def __init__(
        self, experiment: Experiment, assignment: Assignment, address: tuple[str, int] | None, seed: int
    ) -> None:
        seat, self.settings, self._signals = assignment.seat, experiment.settings.env, assignment.signals
        if seat is None or seat.rank is None:
            raise ConfigError("External simulators evaluate where they train, so this run has no use for --eval-only.")
        self._is_serial = assignment.coordinator_url is None
        self._seeds = (derive_seed(seed, episode) for episode in itertools.count())
        self.training, self.evaluation = _Borrower(self, seat.envs), _Borrower(self, max(1, seat.eval_envs))
        self.evaluation.controls = self.settings.eval_controls
        self.calls: dict[int, dict[str, Any]] = {}
        """The call that the next reply to each env's simulator will carry, by env."""
        self.free: set[int] = set()
        """The envs that are between episodes."""
        self.longest_seconds = 0.0
        """About the longest that a simulator has lately taken to answer."""
        self._waiting: dict[Request, None] = {}
        self._owners: dict[int, tuple[_Borrower, int]] = {}
        """The borrower that is playing an episode on each env, and the env's row there."""
        self._replied_at: dict[int, float] = {}
        """When each simulator last got a reply, by its first env. It is 0 until the first reply."""
        self._steps_waited, self._checked_at = 0, 0.0
        self._warnings = InfoWarnings(self.settings.info_keys, self._signals)

        def key() -> str | None:
            token = assignment.token()
            return token and simulator_key(token)

        address = address or (self.settings.host, self.settings.port and self.settings.port + seat.rank)
        self._simulators = Simulators(self.settings, address, seat.envs, key)

    def await_spaces(self) -> None:
        """Wait until the spaces are known. Only a first observation shows whether `info` has action masks."""
        signals = self._signals
        signals.warn(f"Simulators dial {self._simulators.url}")
        signals.activity = self.describe
        while not self._simulators.has_spaces.wait(0.1):
            if signals.wrap_up or (self._is_serial and signals.stopping):
                raise GaveUp("stopped waiting for a simulator")
        for borrower in (self.training, self.evaluation):
            borrower.take_spaces(self._simulators.spaces, signals)

    def has_waiting_simulator(self) -> bool:
        self._listen(0)
        return bool(self._waiting)

    def exchange(self) -> None:
        """Reply to the simulators and wait for their next requests, once all earlier answers have been acted on."""
        if not (self.training.has_news or self.evaluation.has_news):
            self._start_episodes()
            self._reply()
            self._listen(_RECEIVE_SECONDS)

    def take_back(self, borrower: "_Borrower", row: int) -> None:
        """End the episode of a borrower's row. Whatever its env still answers is not used."""
        if (env := borrower.envs.pop(row, None)) is not None:
            del self._owners[env]
            self.calls.pop(env, None)
            self.free.add(env)

    def describe(self) -> str:
        count, url = len(self._simulators), self._simulators.url
        if not count:
            return f"waiting for a simulator at {url}"
        return f"serving {count} {'simulators' if count > 1 else 'simulator'} at {url}"

    def close(self) -> None:
        self._simulators.close(has_run_ended=self._is_serial or (self._signals.stopping and self._signals.wrap_up))

    def _start_episodes(self) -> None:
        """Give each free env of a waiting simulator to an evaluation episode, or else back to training."""
        wanted, is_stopping = self.evaluation.wanted, self._signals.stopping
        if not (self.free or wanted):
            return
        ready = [env for request in self._waiting for env in request.envs.tolist()]
        if not wanted or self.evaluation.envs:
            self._steps_waited = 0
        if wanted and (is_stopping or self._steps_waited >= _PATIENCE_STEPS):
            training = [env for env in ready if env in self.training.envs]
            to_cut = training if is_stopping else training[:1]
            for env in to_cut:
                self._lose(env)
        free = [env for env in ready if env in self.free]
        for env in free:
            if wanted:
                row = next(iter(wanted))
                self._lend(env, self.evaluation, row, wanted.pop(row))
            elif self.training.controls is not None and not is_stopping:
                self._lend(env, self.training, env, next(self._seeds))

    def _lend(self, env: int, borrower: "_Borrower", row: int, seed: int) -> None:
        self.free.remove(env)
        self._owners[env] = borrower, row
        borrower.envs[row], borrower.is_busy[row] = env, True
        is_evaluation, may_fail = borrower is self.evaluation, self.settings.failure_reward is not None
        borrower.seeds[row] = seed
        self.calls[env] = reset_call(seed, borrower.controls or {}, is_evaluation=is_evaluation, may_fail=may_fail)

    def _lose(self, env: int) -> None:
        if env in self._owners:
            borrower, row = self._owners[env]
            borrower.lose(row)
            self.take_back(borrower, row)

    def _reply(self) -> None:
        """Reply to each waiting simulator that has a call. Its envs with no call rest, so that the others go on."""
        now = time.monotonic()
        for request in list(self._waiting):
            envs = request.envs.tolist()
            if not self.calls.keys().isdisjoint(envs):
                del self._waiting[request]
                self._replied_at[envs[0]] = now
                calls = [self.calls.pop(env, {}) for env in envs]
                self._signals.calls.steps += sum("action" in call for call in calls)
                self._signals.calls.resets += sum("reset" in call for call in calls)
                request.reply(calls)

    def _listen(self, seconds: float) -> None:
        if time.monotonic() - self._checked_at >= _SILENCE_CHECK_SECONDS:
            self._checked_at = time.monotonic()
            self._simulators.drop_silent()
        with suppress(queue.Empty):
            event = self._simulators.events.get(timeout=seconds)
            while True:
                if isinstance(event, Gone):
                    self._disconnect(event)
                else:
                    self._take(event)
                event = self._simulators.events.get_nowait()

    def _disconnect(self, gone: Gone) -> None:
        self._signals.warn(gone.notice)
        self._waiting = {request: None for request in self._waiting if request.envs[0] != gone.envs[0]}
        del self._replied_at[int(gone.envs[0])]
        for env in gone.envs.tolist():
            self._lose(env)
            self.free.discard(env)

    def _take(self, request: Request) -> None:
        self._waiting[request] = None
        first = int(request.envs[0])
        resets, steps, names, failed = request.answers
        if first in self._replied_at:
            self.longest_seconds = max(0.99 * self.longest_seconds, time.monotonic() - self._replied_at[first])
        else:
            self._replied_at[first] = 0.0
            self.free.update(request.envs.tolist())
        for answers, is_step in ((resets, False), (steps, True)):
            if answers is not None:
                owners = [self._owners.get(env, (None, -1)) for env in request.envs[answers.envs].tolist()]
                answers = answers._replace(envs=np.array([row for _, row in owners]))
                for borrower in (self.training, self.evaluation):
                    is_its = [owner is borrower for owner, _ in owners]
                    if any(is_its):
                        borrower.deliver(answers if all(is_its) else answers.take(np.array(is_its)), is_step=is_step)
        for place, crash in failed.items():
            if (env := int(request.envs[place])) in self._owners:
                borrower, row = self._owners[env]
                borrower.failed[row] = crash
        if steps is not None:
            self._steps_waited += len(steps.envs)
            if self.settings.info_keys:
                self._warnings.note_names(names, has_mask=True)
                self._warnings.note_steps(steps)


class _Borrower(Rows):
    """Training's or evaluation's view of the envs. A row has an env from a reset to the end of that episode."""

    is_shared = True

    def __init__(self, owner: ExternalEnvs, size: int) -> None:
        self._owner, self.time_limit = owner, owner.settings.max_episode_steps
        self.controls: Controls | None = None
        """The controls for each reset. Training's are None until it has had a task."""
        self.envs: dict[int, int] = {}
        """The env of each row that has one."""
        self.wanted: dict[int, int] = {}
        """The seed of each row that waits for an env."""
        self.is_busy = np.zeros(size, bool)
        self._steps: list[Arrivals] = []
        self._resets: list[Arrivals] = []
        self._lost: list[int] = []
        self.seeds: dict[int, int] = {}
        self.failed: dict[int, Crash] = {}
        """The rows whose failed steps the next `receive` returns."""

    def take_spaces(self, spaces: Spaces, signals: WorkerSignals) -> None:
        settings = self._owner.settings
        self.spaces, self._failures = spaces, Failures(settings, signals)
        self._failed_steps: FailedSteps | None = None
        if settings.failure_reward is not None:
            self._failed_steps = FailedSteps(settings.failure_reward, len(self), spaces, len(settings.info_keys))

    def __len__(self) -> int:
        return len(self.is_busy)

    @property
    def idle(self) -> Array:
        return np.flatnonzero(~self.is_busy)

    @property
    def is_attended(self) -> bool:
        return self._owner.has_waiting_simulator()

    @property
    def patience_seconds(self) -> float:
        return 1 + 2 * self._owner.longest_seconds

    @property
    def has_news(self) -> bool:
        return bool(self._steps or self._resets or self._lost or self.failed)

    def set_controls(self, controls: Controls) -> None:
        self.controls = controls

    def reset(self, env: int, seed: int | None = None) -> None:
        """End a row's episode. With a seed it waits for an env. Training gets those that no evaluation wants."""
        self._owner.take_back(self, env)
        self.is_busy[env] = True
        if seed is not None:
            self.wanted[env] = seed

    def step(self, envs: Array, actions: Sequence[Any]) -> None:
        self.is_busy[envs] = True
        for row, action in zip(envs.tolist(), actions, strict=True):
            if row in self.envs:  # a row with no env is lost, which the next `receive` reports
                self._owner.calls[self.envs[row]] = {"action": action}

    def receive(self) -> News:
        self._owner.exchange()
        news = News(Arrivals.join(self._steps), Arrivals.join(self._resets), self._lost)
        self._steps, self._resets, self._lost = [], [], []
        if self._failed_steps is not None:
            news = self._with_failed_steps(news, self._failed_steps)
        self.is_busy[news.lost] = False
        for answers in filter(None, (news.steps, news.resets)):
            self.is_busy[answers.envs] = False
        return news

    def _with_failed_steps(self, news: News, failed_steps: FailedSteps) -> News:
        failed, self.failed = self.failed, {}
        self._failures.has_stepped |= news.steps is not None
        for row, crash in failed.items():
            steps, is_evaluation = int(failed_steps.good_steps[row]), self is self._owner.evaluation
            self._failures.note_failed_step(row, self.seeds[row], crash, steps, is_evaluation=is_evaluation)
        failed_steps.note_resets(news.resets)
        return news._replace(steps=failed_steps.joined(news.steps, list(failed)))

    def release(self, envs: Array) -> None:
        for row in envs.tolist():
            self._owner.take_back(self, row)
            self.wanted.pop(row, None)
            self._forget_answers(row)
        self._lost = [row for row in self._lost if row not in envs]
        self.is_busy[envs] = False

    def deliver(self, answers: Arrivals, *, is_step: bool) -> None:
        (self._steps if is_step else self._resets).append(answers)

    def lose(self, row: int) -> None:
        self._forget_answers(row)
        self._lost.append(row)

    def describe_wait(self) -> str:
        return self._owner.describe()

    def _forget_answers(self, row: int) -> None:
        self.failed.pop(row, None)
        for answers in (self._steps, self._resets):
            answers[:] = [each.take(each.envs != row) for each in answers if (each.envs != row).any()]
