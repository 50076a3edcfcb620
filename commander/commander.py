"""Hands out tasks, and accepts each result once."""

import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from muster.commander import batches, constraints, ending, evaluations, learning, orders, rows, shortening, snapshots
from muster.commander.budget import Budget
from muster.commander.leases import COLLECTING, Lease, Leases, WorkerState
from muster.commander.ledger import Ledger, OpenBatch, Receipt, Score, add_up
from muster.commander.plan import Plan
from muster.commander.setbacks import Setbacks
from muster.commander.speeds import CollectorSpeeds
from muster.commander.team import Team
from muster.core.data.spaces import Spaces
from muster.core.protocol import messages
from muster.core.protocol.messages import (
    ENV_RESTART,
    FAILED_STEP,
    NOT_FINITE,
    EpisodesTask,
    Failure,
    LearnTask,
    Lesson,
    Phase,
    SaveTask,
    StepsTask,
    Task,
)
from muster.core.protocol.status import Change
from muster.core.system.errors import ConfigError, explain

MAX_WARNINGS = 50
_FIRST_FAILURES = (ENV_RESTART, FAILED_STEP)


@dataclass(frozen=True)
class Accepted:
    """The records that the journal stores for an accepted result, besides the ledger."""

    receipt: Receipt | None = None
    lesson: Lesson | None = None
    row: rows.Row | None = None


class Commander:
    """Decides a run's tasks, and alone changes its ledger. Call `tick` with the time before any other method."""

    def __init__(self, plan: Plan, ledger: Ledger, now: float, changes: Mapping[str, str] = {}) -> None:
        """Start or resume the run in `ledger`. `changes` holds the settings that a resume has changed."""
        self.plan, self.ledger = plan, ledger
        self.workers: dict[str, WorkerState] = {}
        self.leases, self.speeds = Leases(), CollectorSpeeds()
        steps = plan.settings.stop.simulator_steps
        self._budget = None if steps is None else Budget(steps, ledger, plan, self.leases, self.speeds)
        self.learners: dict[str, str] = {}
        """Learner names by worker id, in order of arrival. The first form the team, and the rest stand by."""
        self.team: Team | None = None
        self.notices: list[str] = []
        """Messages for the user. Whoever shows them clears the list."""
        self._now = now
        self._is_timing = False
        self._interrupted_at: float | None = None
        self._stopping_at: float | None = None
        self._setbacks = Setbacks()
        self._ids = (f"{ledger.incarnations}.{serial}" for serial in itertools.count(1))

        if ledger.incarnations and not ledger.ended:  # the previous coordinator crashed
            self.count_restart("coordinator")
        ledger.incarnations += 1
        if plan.pacing.updates:  # release 4d4c5d4 collected steps for such a run, only to have a clock
            ledger.batches = [batch for batch in ledger.batches if batch.updates]
        if ledger.ended or changes:  # after a mere crash, the orders stand
            orders.reconsider(ledger, changes)
        ledger.ended, ledger.failure, ledger.signal = False, None, None
        ledger.is_final_skipped, ledger.unscored_version = False, None
        if changes:  # a changed setting may have fixed the cause of a warning
            ledger.warnings = {topic: text for topic, text in ledger.warnings.items() if topic in _FIRST_FAILURES}
        for key, change in changes.items():
            ledger.changes.append(Change(env_steps=min(ledger.learned_steps, ledger.env_steps), key=key, change=change))
            if not key.startswith("code:"):
                self.notices.append(f"From here on, {key} is {change}.")
        if plan.eval_every_steps is None:
            ledger.evaluations_due = []
        if ledger.stop_reason not in ending.conditions_met(ledger, plan):
            ledger.stop_reason = None
        self._settle()

    @property
    def phase(self) -> Phase:
        if self.ledger.ended:
            return "ended"
        return "running" if self.ledger.stop_reason is None else "stopping"

    @property
    def has_work_for_collectors(self) -> bool:
        """Whether `next_task` may have a task for any collector."""
        return self._is_evaluation_open or bool(self._batches_with_room())

    # Events

    def tick(self, now: float) -> None:
        if self._is_timing and self.ledger.stop_reason != "interrupted" and not self.ledger.ended:
            self.ledger.seconds += now - self._now
        self._now = now

    def expire(self) -> None:
        """End the leases that were not renewed, so that what is left of them is handed out again."""
        for lease in self.leases:
            if lease.deadline < self._now:
                self.leases.end(lease)
        self._settle()

    def add(self, worker: str, state: WorkerState) -> None:
        if self.workers.setdefault(worker, state) is state and state.rank is not None:
            self.speeds.add(state)
        if state.role == "learner":
            self.learners[worker] = state.name
            self._form_team()

    def remove(self, worker: str, *, is_lost: bool = False) -> None:
        """Remove a worker and end its leases. Fail the run if evaluations keep crashing their workers."""
        if (state := self.workers.pop(worker, None)) is not None:
            if is_lost and (failure := self._setbacks.note_lost(state)):
                self.fail(failure)
            if self.team is not None and worker in self.team.members and len(self.team.members) > 1:
                self._setbacks.forgive_learners(self.ledger.version)
            if state.rank is not None:
                self.speeds.remove(state)
            self.learners.pop(worker, None)
            self.leases.end_others(state, kept=())
            self._settle()

    def renew(self, worker: str, holding: Collection[str], *, is_complete: bool = False) -> None:
        """Renew the leases in `holding`. If it `is_complete`, end the others: their replies never arrived."""
        if (state := self.workers.get(worker)) is not None:
            if is_complete:
                self.leases.end_others(state, kept=holding)
                self._form_team()
            for task in state.leases.keys() & set(holding):
                state.leases[task].deadline = self._now + self.plan.lease_seconds

    def take_spaces(self, spaces: Spaces) -> None:
        """Take the spaces of the first collector that is ready, or of the learner's data in a run with no env."""
        self.ledger.spaces = spaces

    def take_time_limit(self, steps: int | None) -> None:
        """Take the limit on episodes from a collector that is ready, and refuse a budget that is too small for it."""
        self.ledger.time_limit = max(filter(None, [steps, self.ledger.time_limit]), default=None)
        if self._budget is not None and (cause := self._budget.refusal()):
            self.fail(Failure(cause=cause, exit_status=2))

    def count_calls(self, worker: str, calls: messages.Calls) -> None:
        """Add what is new in a collector's totals of env calls."""
        ledger = self.ledger
        steps, resets = ledger.calls.get(calls.counter, (0, 0))
        new_steps, new_resets = max(0, calls.steps - steps), max(0, calls.resets - resets)
        ledger.calls[calls.counter] = steps + new_steps, resets + new_resets
        ledger.simulator_steps += new_steps
        ledger.simulator_resets += new_resets
        if (state := self.workers.get(worker)) is not None:
            state.allowed_steps -= new_steps

    def next_life(self, rank: int) -> int:
        """Count one more use of this collector rank, and return how often it was used before."""
        life = self.ledger.lives.get(rank, 0)
        self.ledger.lives[rank] = life + 1
        return life

    def count_restart(self, name: str) -> None:
        """Count that the coordinator or the worker of this name was lost, or was started again after it left."""
        self.ledger.restarts += 1
        self.ledger.restarts_by_name[name] = self.ledger.restarts_by_name.get(name, 0) + 1

    def count_env_failures(self, restarts: int, failed_steps: int) -> None:
        self.ledger.env_restarts += restarts
        self.ledger.failed_steps += failed_steps

    def warn(self, topic: str, text: str) -> None:
        """Record the first warning on a topic. An empty `text` withdraws the topic's warning."""
        if not text:
            if topic in self.ledger.warnings or len(self.ledger.warnings) < MAX_WARNINGS // 2:
                self.ledger.warnings[topic] = ""
        elif topic not in self.ledger.warnings and len(self.ledger.warnings) < MAX_WARNINGS:
            self.ledger.warnings[topic] = text
            if topic != ENV_RESTART:  # each env restart has a notice of its own
                self.notices.append(text)

    def lose_snapshot(self, version: int) -> None:
        for lease in self.leases.of_kind("evaluation", *COLLECTING):
            if self.ledger.snapshots.get(version) in messages.snapshots_of(lease.task):
                self.leases.end(lease)
        if version == self.ledger.version:
            for lease in self.leases.of_kind("learn"):
                self.leases.end(lease)
        if version in self.ledger.snapshots:
            snapshots.lose(self.ledger, version)
        if self.ledger.failure is None:  # even a run with nothing else left to do must replace the snapshot
            self.ledger.ended = False
        self._settle()

    def replace_best(self, earlier: tuple[Score, str] | None) -> None:
        snapshots.replace_best(self.ledger, earlier)
        if self.ledger.stop_reason in ending.TARGETS:
            self.ledger.stop_reason = None

    def confirm_policies(self, versions: Collection[int]) -> None:
        """Record that these versions have been copied to `policies/`."""
        due = self.ledger.policies_due
        self.ledger.policies_due = {version: steps for version, steps in due.items() if version not in versions}

    def swap_notes(self, notes: messages.Notes) -> dict[str, str] | None:
        return self.team.swap(notes) if self.team is not None and not self.ledger.ended else None

    def interrupt(self, signal: int | None) -> None:
        if self._interrupted_at is None and not self.ledger.ended:
            self._interrupted_at = self._now
            if self.ledger.stop_reason is None:
                self.ledger.stop_reason, self.ledger.signal = "interrupted", signal
            self._settle()

    def fail(self, failure: Failure, *, even_if_ended: bool = False) -> None:
        """Fail the run, unless it has failed already. `even_if_ended` is for errors in saving an ended run."""
        if self.ledger.failure is None and (even_if_ended or not self.ledger.ended):
            self.ledger.stop_reason, self.ledger.failure = "failed", failure
            self._settle()

    def accept(self, worker: str, result: messages.Result) -> Accepted | None:
        """Apply a result to the ledger. Return None if it is late, repeated, or not an answer to its task."""
        lease = self.leases.get(result.task)
        if lease is None or lease.holder is not self.workers.get(worker) or self.ledger.ended:
            return None
        match lease.task, result:
            case _, messages.Failed():
                accepted = self._failed(lease, result)
            case _ if result.part < lease.next_part:
                return None
            case StepsTask() as task, messages.Collected() if result.steps <= lease.left + task.spare_steps:
                accepted = self._collected(lease, result)
            case EpisodesTask(kind="episodes"), messages.Collected() if result.fragment is not None:
                accepted = self._collected(lease, result)
            case LearnTask(publishes=False) | SaveTask(publishes=False), messages.Followed():
                accepted = Accepted()
            case LearnTask(publishes=True) as task, messages.Learned() if result.done:
                accepted = self._learned(task.lesson, result)
            case LearnTask() | SaveTask(), messages.Saved() if result.checkpoint.version <= self.ledger.version:
                learning.record_saved(self.ledger, self.plan, result)
                accepted = Accepted()
            case EpisodesTask(kind="evaluation") as task, messages.Played() if result.done:
                accepted = self._evaluated(task, result)
            case _:
                return None
        role = "evaluator" if lease.task.kind == "evaluation" else lease.holder.role
        if accepted.row is not None and self.plan.curriculum is not None:
            self.ledger.latest_rows[accepted.row["kind"]] = accepted.row
        add_up(self.ledger.phase_seconds, result.seconds, prefix=f"{role}/")
        lease.next_part = result.part + 1
        if result.done or (lease.task.kind in COLLECTING and not lease.left):
            self.leases.end(lease)
            if self.team is not None and result.kind != "failed":
                self.team.unfinished.discard(result.task)
        self._settle()
        return accepted

    def _collected(self, lease: Lease, result: messages.Collected) -> Accepted:
        assert lease.holder.rank is not None
        numbers = lease.task.numbers if isinstance(lease.task, EpisodesTask) else []
        overrun = 0 if numbers else max(0, result.steps - lease.left)
        receipt = Receipt(batch=lease.subject, rank=lease.holder.rank, numbers=numbers, result=result, overrun=overrun)
        receipt.seconds = self.ledger.seconds
        batches.credit(self.ledger, receipt)
        self.leases.pay(lease, receipt.amount)
        if result.steps and (busy := result.seconds.get("env", 0) + result.seconds.get("acting", 0)) > 0:
            self.speeds.measure(lease.holder, result.steps, busy)
        return Accepted(receipt=receipt)

    def _learned(self, lesson: Lesson, result: messages.Learned) -> Accepted:
        if lesson.version and (warning := shortening.watch(self.ledger, self.ledger.batches[0])):
            self.warn("shortening", warning)
        accepted = Accepted(None, *learning.record(self.ledger, self.plan, lesson, result))
        self._refuse(constraints.missing_key(self.ledger))
        return accepted

    def _evaluated(self, task: EpisodesTask, result: messages.Played) -> Accepted:
        self._setbacks.note_evaluated()
        if result.cut and not self.ledger.cut_eval_episodes:
            self.notices.append(
                f"{result.cut} of {len(result.returns)} evaluation episodes had not ended after "
                f"{max(result.lengths):,} steps, and were cut. {evaluations.cut_advice(self.plan)}"
            )
        try:
            row = evaluations.record(self.ledger, self.plan, task, result)
        except ConfigError as error:
            self._refuse(str(error))
            return Accepted()
        for topic, text in evaluations.warnings_of(self.ledger, task, result):
            self.warn(topic, text)
        return Accepted(row=row)

    def _refuse(self, cause: str | None) -> None:
        """Fail the run for a mistake in its config or its env, if there is a `cause`."""
        if cause is not None and self.ledger.failure is None:
            self.ledger.stop_reason, self.ledger.failure = "failed", Failure(cause=cause, exit_status=2)

    def _failed(self, lease: Lease, result: messages.Failed) -> Accepted:
        kind, open_batches = lease.task.kind, self.ledger.batches
        if result.is_not_finite and kind == "learn" and open_batches and self._setbacks.drop(open_batches[0]):
            number = open_batches[0].number
            self.warn(NOT_FINITE, f"Batch {number} was dropped, and the run goes on without it. {result.error}")
        elif failure := self._setbacks.note_error(lease, result):
            self.fail(failure)
        else:
            error = f"{lease.holder.name}: {result.error}".splitlines()[0]
            self.notices.append(f"{error} (the {kind} task is handed out again)")
        return Accepted()

    def _form_team(self) -> None:
        size = self.plan.settings.system.learners
        members = dict(itertools.islice(self.learners.items(), size))
        if self.team is not None:
            if self.team.members == members and all(map(self.leases.get, self.team.unfinished)):
                return
            for lease in self.leases.of_kind("learn", "save"):
                self.leases.end(lease)
        self.team = Team(next(self._ids), members) if len(members) == size else None

    def _settle(self) -> None:
        """Update the team, the stop reason, the open batches and the needed snapshots after an event."""
        self._form_team()
        ledger, plan = self.ledger, self.plan
        if ledger.stop_reason is None:
            ledger.stop_reason = next(iter(ending.conditions_met(ledger, plan)), None)
        if ledger.stop_reason is None:
            batches.open_batches(ledger, plan)
            batches.fit_to_budget(ledger, plan, self.leases)
            self._skip_evaluations()
            if self._budget is not None and self._budget.fit_batches():
                ledger.stop_reason = "simulator_steps"
        self._decide_orders()
        if ledger.stop_reason is not None:
            is_learning = ending.may_learn(ledger, plan) or self.leases.of_kind("learn")
            if ledger.stop_reason in ending.BUDGETS and not is_learning:
                evaluations.consider(ledger, plan, is_last=True)
            self._skip_evaluations()
            self._stopping_at = self._now if self._stopping_at is None else self._stopping_at
            since = None if self._interrupted_at is None else self._now - self._interrupted_at
            if not ending.awaits_counts(ledger, plan, self.leases, self._now - self._stopping_at):
                ledger.ended |= ending.is_over(ledger, plan, self.leases, self.team is not None, since)
            if ledger.ended and ledger.stop_reason != "interrupted":
                self._refuse(constraints.missing_key(ledger))
        in_use = [name for lease in self.leases.of_kind("evaluation") for name in messages.snapshots_of(lease.task)]
        snapshots.forget_unused(ledger, plan, in_use)

    def _skip_evaluations(self) -> None:
        if self._budget is not None and (warning := self._budget.skip_evaluations()):
            self.warn(warning, warning)

    def _decide_orders(self) -> None:
        for batch in self.ledger.batches:
            if batch.orders is None and self.ledger.failure is None:
                try:
                    batch.orders = orders.decide(batch, self.ledger, self.plan)
                    zeros = orders.zero_rates(batch.orders, self.plan)
                except Exception as error:  # command mode may be the user's own code
                    status: Any = 2 if isinstance(error, ConfigError) else 1
                    return self.fail(Failure(cause=f"coordinator: {explain(error)}", exit_status=status))
                for name in zeros:
                    self.warn(
                        f"zero {name}",
                        f"{name} is 0 from env step {batch.env_steps:,} on, so nothing is learned at that rate. "
                        "Give it a longer schedule or a higher end: a resume may change it.",
                    )

    # Tasks

    def next_task(self, worker: str) -> Task | None:
        state = self.workers.get(worker)
        if state is None or self.ledger.ended:
            return None
        if state.role == "learner":
            return self._learner_task(worker)
        if self._should_evaluate(state):
            if state.leases:
                return None
            task = evaluations.next_task(self.ledger, self.plan, next(self._ids))
            if self._budget is not None:
                task = task.model_copy(update={"max_steps": self._budget.for_evaluation()})
            return self._grant(task, state, task.version)
        return self._collecting_task(state)

    def _learner_task(self, worker: str) -> Task | None:
        if (team := self.team) is None or worker not in team.members:
            return None
        if team.is_idle and (task := learning.next_task(self.ledger, self.plan, self._ids)) is not None:
            team.begin(task, self._ids)
            self._is_timing |= task.kind == "learn" and task.lesson.has_no_batch
        if (task := team.take(worker)) is None:
            return None
        return self._grant(task, self.workers[worker], task.lesson.version if task.kind == "learn" else task.version)

    @property
    def _is_evaluation_open(self) -> bool:
        is_due = ending.is_evaluation_due(self.ledger) or ending.is_final_evaluation_due(self.ledger, self.plan)
        if not is_due or self.leases.of_kind("evaluation") or self.ledger.is_snapshot_lost:
            return False
        return self._budget is None or self._budget.for_evaluation() is not None

    def _should_evaluate(self, state: WorkerState) -> bool:
        """Return whether this collector should evaluate now. Evaluation-only collectors take precedence."""
        has_evaluator = len(self.workers) > self.speeds.size + len(self.learners)
        return self._is_evaluation_open and (state.rank is None or not has_evaluator)

    def _batches_with_room(self) -> list[OpenBatch]:
        if self.ledger.stop_reason is not None or self.ledger.is_snapshot_lost:
            return []
        with_room = [batch for batch in self.ledger.batches if batches.unassigned(batch, self.leases)]
        return with_room if self._budget is None else list(filter(self._budget.may_collect, with_room))

    def _collecting_task(self, state: WorkerState) -> Task | None:
        if state.rank is None:
            return None
        for batch in self._batches_with_room():
            if share := batches.share_for(state, batch, self.leases, self.speeds, self.plan):
                self._is_timing, state.version = True, batch.version
                share = share if self._budget is None else share[: self._budget.for_training]
                task = batches.task_for(share, state, batch, self.ledger, self.plan, next(self._ids))
                if self._budget is not None and isinstance(task, EpisodesTask):
                    task = task.model_copy(update={"max_steps": self._budget.for_episodes(len(share), batch)})
                return self._grant(task, state, batch.number, len(share))
        return None

    def _grant(self, task: Task, state: WorkerState, subject: int, share: int = 0) -> Task:
        self.leases.grant(Lease(task, state, subject, self._now + self.plan.lease_seconds, share))
        return task
