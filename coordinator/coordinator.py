"""Answers workers: passes what they say to the commander, and journals it before replying."""

import json
import logging
import math
import os
import sqlite3
import threading
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from secrets import token_hex

from muster.commander.batches import thin_batch_warning
from muster.commander.commander import Accepted, Commander
from muster.commander.leases import WorkerState
from muster.commander.plan import Plan
from muster.coordinator.callbacks import guarded
from muster.coordinator.clock import Clock
from muster.coordinator.polls import Parked, Polls
from muster.coordinator.records.keeper import Keeper, Unkept
from muster.coordinator.records.metrics import Metrics
from muster.coordinator.records.provenance import provenance_of
from muster.coordinator.records.repair import repair_snapshots
from muster.coordinator.records.resume import open_run
from muster.coordinator.records.store import BadTransfer, Needs, Store
from muster.coordinator.roster import Member, Refused, Roster
from muster.coordinator.status import report
from muster.coordinator.status.notices import Notices
from muster.coordinator.status.progress import ProgressClock
from muster.coordinator.tracking.trackers import start_trackers
from muster.core.config.bundle import Bundle
from muster.core.config.combinations import Unfit
from muster.core.config.own_code import OwnCode
from muster.core.data.file_names import task_of
from muster.core.data.folder import RunFolder
from muster.core.protocol import messages
from muster.core.protocol.messages import Dispatch, Failure, Forgotten
from muster.core.protocol.pacing import CommandMode
from muster.core.protocol.status import Status
from muster.core.system.errors import explain, is_machine_fault
from muster.core.system.files import write_whole
from muster.core.system.packages import is_built_in
from muster.policy.runtime.advice import advice_on_updates
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import read_opponent

log = logging.getLogger(__name__)


class Coordinator:
    """The coordinator's side of the worker protocol (`Link`). Any thread may call it."""

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        code: OwnCode | None = None,
        *,
        resume: bool,
        is_serial: bool = False,
        offer: Bundle | None = None,
    ) -> None:
        """Open or resume the run in `folder`. In a serial run leases never expire, so a debugger may pause it.

        `offer` is the config's folder, for workers that ask for it by its hash.
        """
        settings, policy = experiment.settings, experiment.policy
        Unfit.SERIAL_LEARNERS.refuse_if(is_serial and settings.system.learners > 1)
        evaluation = policy.settings.eval
        self.experiment, self.folder = experiment, folder
        self.code = code or OwnCode()
        self._manifest, self._provenance = self.code.manifest, provenance_of(self.code, settings.env)
        self.offered_hash = offer.manifest.sha256 if offer else None
        self._offers = {self._manifest.sha256: self.code.bundle, self.offered_hash: offer} if offer else {}
        self.incarnation = token_hex(6)
        self.ended = threading.Event()
        command: CommandMode = policy.command
        if not is_built_in(policy.declaration.command):
            command = guarded(command, "policy.type's command mode", is_serial=is_serial)
        curriculum = experiment.curriculum()
        if curriculum is not None and not isinstance(settings.env.controls, dict):
            curriculum = guarded(curriculum, "env.controls", is_serial=is_serial)
        self._plan = Plan(
            settings,
            policy.pacing,
            command,
            evaluation.episodes,
            evaluation.every_steps,
            lease_seconds=math.inf if is_serial else settings.system.heartbeat_timeout_seconds,
            eval_score=evaluation.score,
            best_by=evaluation.best_by,
            final_episodes=experiment.final_episodes,
            eval_episode_steps=evaluation.max_episode_steps,
            curriculum=curriculum,
            constraints=policy.settings.constraints,
            advice_on_updates=advice_on_updates(policy),
        )
        fixed = (*experiment.league_opponents.values(), *experiment.eval_opponents.values())
        copies = {each.copy: read_opponent(each, folder if resume else None) for each in fixed if each.is_snapshot}
        self._journal, self.ledger, changes = open_run(folder, experiment, self._manifest, resume=resume)
        self._journal_file = folder.journal.stat()
        self._clock = Clock(self._plan.lease_seconds)
        accepted = self.ledger.model_copy(deep=True)
        self._commander = Commander(self._plan, self.ledger, self._clock.now(), changes)
        self._lock, self._keeping = threading.RLock(), threading.Lock()
        self._keeper: Keeper | None = None
        if settings.experience.max_bytes and policy.pacing.steps:
            self._keeper = keeper = Keeper(folder, experiment.json, self.ledger, self._warn_of_store)
            self._journal.needed_after = lambda: keeper.version
        self._journal.begin(self.ledger, experiment.json, self._manifest)
        for name, snapshot in copies.items():  # where every collector can reach them
            write_whole(folder.path / name, snapshot.to_bytes(), durable=True)
        self._copies = set(copies)
        self._roster = Roster(self._commander, experiment.eval_envs if evaluation.every_steps else 0)
        self._metrics = Metrics(folder, accepted, self._journal.rows(), is_offline=bool(policy.pacing.updates))
        self.store = Store(folder)
        self._polls = Polls(self._commander)
        self._pace, self._notices = ProgressClock(self._clock.now()), Notices(self.incarnation, self._journal, resume)
        if self.ledger.restarts > accepted.restarts:
            steps = self.ledger.env_steps
            self.notice(f"The coordinator has restarted after a crash, and goes on from env step {steps:,}.")
        if edited := [key.removeprefix("code:") for key in changes if key.startswith("code:")]:
            self.notice(f"From here on, the run has your edits to {', '.join(edited)}.")
        self._warned_of_thin_batch = False
        self._heard: deque[str] = deque(maxlen=4096)
        """The ids of recently received news, so that a repeated request counts once."""
        self.is_journalling = True
        """False once a commit has failed. The ledger is then ahead of the journal, so no file may be removed."""
        self.repair(list(self.ledger.snapshots.values()))
        self.trackers = start_trackers(experiment, folder, self.ledger.run, self.sync_journal, self.notice)

    # What workers call

    def join(self, message: messages.Join) -> messages.Welcome:
        with self._event() as now:
            message = self._roster.checked(message)
            if (namesake := self._roster.named(message.name)) is not None:
                self._drop(namesake, is_lost=namesake.join.pid != message.pid)
            member = self._roster.admit(message, now)
            log.info("%s joined.", member.label)
            if not self.ledger.ended and (news := self._roster.greet(member)):
                self.notice(news)
            self._commit()
            return messages.Welcome(
                worker=member.id,
                run=self.ledger.run,
                incarnation=self.incarnation,
                config=self.experiment.json,
                code=self._manifest,
                provenance=self._provenance,
                folder=str(self.folder.path),
                seat=member.seat,
                phase=self._commander.phase,
                has_spaces=self.ledger.spaces is not None,
            )

    def ready(self, message: messages.Ready) -> Dispatch:
        with self._event() as now:
            member = self._roster.seen(message.worker, now)
            if member.join.role == "collector" or message.spaces is not None:
                self._check_spaces(member, message)
            self._commander.take_time_limit(message.time_limit)
            member.transport = message.transport
            self._commander.add(member.id, WorkerState(member.label, member.join.role, member.seat))
            if not self._warned_of_thin_batch:
                warning = thin_batch_warning(self._plan, self._commander.speeds.envs)
                if warning:
                    self._warned_of_thin_batch = True
                    self.notice(warning)
            return Dispatch(phase=self._commander.phase)

    def heartbeat(self, message: messages.Heartbeat) -> Dispatch:
        with self._lock:
            now = self._clock.now()
            self._commander.tick(now)
            self._hear(message, now)
            self._commander.renew(message.worker, message.holding)
            return Dispatch(phase=self._commander.phase)

    def poll(self, message: messages.Poll) -> Dispatch:
        if any(getattr(result, "checkpoint", None) for result in message.results):
            self.keep_experience()  # or a power cut could leave steps in that checkpoint alone
        parked, notes = Parked(message.notes), message.notes
        waits = message.wants_task or notes is not None
        with self._event() as now:
            member = self._hear(message, now)
            if message.serial < member.serial:  # overtaken on its way here: nobody waits for this reply
                return Dispatch(phase=self._commander.phase)
            member.serial = message.serial
            self._polls.wake(member.id)
            accepted = [self._accept(member, result) for result in message.results]
            self._commander.renew(member.id, message.holding, is_complete=True)
            if notes is not None:
                self._commander.swap_notes(notes)
            if waits:
                self._polls.park(member.id, parked)
        if waits:
            parked.woken.wait(message.wait_seconds)
        with self._lock:
            self._polls.wake(member.id, only=parked)
            found = None if notes is None else self._commander.swap_notes(notes)
            return Dispatch(phase=self._commander.phase, task=parked.task, accepted=accepted, notes=found)

    def recovery(self, message: messages.FromWorker) -> messages.Recovery:
        with self._lock:
            self._roster.seen(message.worker, self._clock.now())
            if self.ledger.spaces is None:
                raise Refused("there is nothing to recover before the first collector is ready.")
            return messages.Recovery(
                spaces=self.ledger.spaces,
                checkpoints=self.ledger.checkpoints,
                lessons=self._journal.lessons(),
            )

    def leave(self, message: messages.Leave) -> Dispatch:
        with self._event() as now:
            member, failure = self._hear(message, now), message.failure
            if failure is not None:
                cause = f"{member.label}: {failure.cause}"
                if failure.fatal or (member.join.role == "collector" and self.ledger.spaces is None):
                    self._commander.fail(failure.model_copy(update={"cause": cause}))
                else:
                    self.notice(cause)
            elif member.transport and self._commander.phase == "running":
                self.notice(f"{member.label} has left, so its tasks go to others.")
            self._drop(member, is_lost=False)
            return Dispatch(phase=self._commander.phase)

    def offer(self, sha256: str) -> Bundle:
        if sha256 not in self._offers:
            raise Refused("it has no code with that hash. Give --code as this coordinator printed it when it started.")
        return self._offers[sha256]

    def download(self, name: str) -> bytes:
        return self.store.path(name).read_bytes()

    def upload(self, name: str, data: bytes) -> None:
        self.receive(name, 0, len(data), data)

    def receive(self, name: str, offset: int, size: int, chunk: bytes) -> None:
        self.store.path(name)
        if self._commander.leases.get(task_of(name)) is None:
            raise Forgotten(f"Nobody holds the task that {name} belongs to.")
        try:
            self.store.receive(name, offset, size, chunk)
        except OSError as error:
            self.fail(error)
            raise BadTransfer(f"The coordinator cannot store {name}: {error}") from None

    # What the run's owner calls

    def stop(self, message: messages.Stop) -> Dispatch:
        with self._event():
            if message.failure is None:
                self._commander.interrupt(message.signal)
            else:
                self._commander.fail(message.failure)
            return Dispatch(phase=self._commander.phase)

    def fail(self, error: Exception) -> None:
        is_disk = isinstance(error, OSError | sqlite3.Error)
        cause = f"cannot write to {self.folder.path}: {error}. Mend that, then --resume." if is_disk else explain(error)
        with self._lock:
            failure = Failure(cause=f"coordinator: {cause}", is_machine_fault=is_disk or is_machine_fault(error))
            self._commander.fail(failure, even_if_ended=True)
            self.ended.set()

    def status(self) -> Status:
        with self._lock:
            return Status(
                **dict(report.summarize(self._commander, self.folder, self._keeper.env_steps if self._keeper else 0)),
                **report.present(self._commander, self._roster, self._pace, self._clock.now()),
                run=self.ledger.run,
                incarnation=self.incarnation,
                notices=list(self._notices.latest),
            )

    def notice(self, text: str) -> None:
        with self._lock:
            self._notices.add(text)

    def tick(self) -> None:
        """Let time pass: silent workers are dropped, and their tasks handed out again."""
        with self._event() as now:
            for member in list(self._roster.members.values()):
                if (silence := now - member.last_seen) > self._plan.lease_seconds:
                    if not self.ledger.ended:
                        self.notice(f"{member.label} has been silent for {silence:.0f} s, so its tasks go to others.")
                    self._drop(member, is_lost=True)
            self._commander.expire()
            self._commit()
        self._metrics.flush()

    def repair(self, snapshots: Collection[str]) -> None:
        """Check these snapshots, and go on without any that is lost."""
        with self._lock:
            versions = [version for version, name in self.ledger.snapshots.items() if name in snapshots]
            if self.ended.is_set():
                return
            with self._journalling():
                notices = repair_snapshots(self._commander, self.folder, versions)
                self._commander.notices += notices
                if notices:
                    self._commit()

    def needs(self, *, with_lessons: bool) -> Needs:
        with self._lock:
            ledger = self.ledger
            files = {*ledger.snapshots.values(), *(name for saved in ledger.checkpoints for name in saved.files)}
            files.update(ledger.acting.values())
            return Needs(
                files | self._copies | (self._fragments(after=-1) if with_lessons else set()),
                tasks=set() if ledger.ended else {lease.task.id for lease in self._commander.leases},
                best=ledger.snapshots[ledger.best_score.version] if ledger.best_score else None,
                newest=None if ledger.is_snapshot_lost else ledger.snapshots.get(ledger.version),
                kept={version: (steps, ledger.snapshots[version]) for version, steps in ledger.policies_due.items()},
            )

    def confirm_policies(self, versions: Collection[int]) -> None:
        with self._lock:
            self._commander.confirm_policies(versions)

    def unsaved_fragments(self) -> set[str]:
        """Return the fragments whose steps are in no checkpoint."""
        with self._lock:
            return self._fragments(after=self.ledger.checkpoints[0].version if self.ledger.checkpoints else -1)

    def keep_experience(self) -> None:
        """Append the newly accepted fragments to `experience/`. This waits for the disk, so call it outside the lock.

        The commits that accepted them are synced first, so that a power cut takes back no step that was kept.
        """
        with self._keeping:
            if self._keeper is None or self._keeper.version is None:
                return
            with self._lock:
                if not self.is_journalling or self.ledger.spaces is None:
                    return
                lessons = self._journal.lessons(after=self._keeper.version)
                learned = {name: steps for lesson in lessons for name, steps in lesson.fragment_steps.items()}
                waiting = {name: steps for batch in self.ledger.batches for name, steps in batch.fragments.items()}
                unkept = Unkept(self.ledger.spaces, self.ledger.version, learned, waiting)
            with self._journalling():
                self._journal.sync()
                self._keeper.keep(unkept)

    def sync_journal(self) -> None:
        self._journal.sync()

    def sync_metrics(self) -> None:
        """Flush `metrics.jsonl` to disk, then delete the flushed rows from the journal."""
        with self._lock:
            last_row = self._journal.last_row
        self._metrics.sync()
        with self._lock:
            if self.is_journalling:
                self._journal.forget_rows(last_row)

    @property
    def worker_count(self) -> int:
        return len(self._roster.members)

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()
        with self._lock:
            self.is_journalling = False
            self._journal.close()
            self._metrics.close()

    def _warn_of_store(self, text: str) -> None:
        with self._lock:
            self._commander.warn("experience", text)

    # Inside the lock

    @contextmanager
    def _event(self) -> Iterator[float]:
        """Hold the lock for one event and yield the time. Afterwards, serve waiting polls and pass on notices."""
        with self._lock:
            now = self._clock.now()
            self._commander.tick(now)
            yield now
            for worker in self._polls.serve():
                self._roster.members[worker].activity = "working"  # until its next heartbeat says more
            self._pass_notices_on()
            if self.ledger.ended:
                self.ended.set()
                self._polls.wake_all()

    def _hear(self, message: messages.Heartbeat, now: float) -> Member:
        member = self._roster.seen(message.worker, now)
        member.activity = message.activity
        if message.calls is not None:
            self._commander.count_calls(member.id, message.calls)
            member.speed.record(now, message.calls.steps)
        if message.news is not None:
            if message.news in self._heard:
                return member
            self._heard.append(message.news)
        self._commander.count_env_failures(message.env_restarts, message.failed_steps)
        for text in message.notices:
            self.notice(f"{member.label}: {text}")
        for topic, text in message.warnings.items():
            self._commander.warn(topic, text and f"{member.label}: {text}")
        self._pass_notices_on()
        return member

    def _fragments(self, after: int) -> set[str]:
        learned = {
            name for lesson in self._journal.lessons(after) for name in (*lesson.fragments, *lesson.fragment_steps)
        }
        return learned.union(*(batch.fragments for batch in self.ledger.batches))

    def _pass_notices_on(self) -> None:
        while self._commander.notices:
            self.notice(self._commander.notices.pop(0))

    def _accept(self, member: Member, result: messages.Result) -> bool:
        lease = self._commander.leases.get(result.task)
        if (accepted := self._commander.accept(member.id, result)) is not None:
            assert lease is not None
            self._pace.record(self._clock.now(), lease.task.kind, result)
            self._commit(accepted)
            if result.kind == "failed":
                self.repair(messages.snapshots_of(lease.task))
        return accepted is not None and self.is_journalling

    def _check_spaces(self, member: Member, message: messages.Ready) -> None:
        if message.spaces is None:
            raise Refused("a collector must report its env's spaces.")
        if self.ledger.spaces is None:
            self._commander.take_spaces(message.spaces)
            self._commit()
        elif found := message.spaces.differences(self.ledger.spaces):
            raise Refused(f"the env's spaces on {member.join.host} are not the run's: {found}.")

    def _drop(self, member: Member, *, is_lost: bool) -> None:
        self._roster.remove(member, is_lost=is_lost)
        self._commander.remove(member.id, is_lost=is_lost)
        self._polls.wake(member.id)

    def _commit(self, accepted: Accepted | None = None) -> None:
        accepted = accepted or Accepted()
        if not self.is_journalling:
            return
        row = None if accepted.row is None else json.dumps(accepted.row)
        with self._journalling():
            # In a folder that was moved, every file seems lost. The journal is still open, and must not hear of that.
            if not os.path.samestat(self.folder.journal.stat(), self._journal_file):
                raise OSError("another folder has taken its place")
            self._notices.commit()
            if accepted.receipt is not None:
                self._journal.add(accepted.receipt)
            else:
                self._journal.commit(self.ledger, accepted.lesson, row)
            if accepted.row is not None and row is not None:
                self._metrics.write(accepted.row, row)

    @contextmanager
    def _journalling(self) -> Iterator[None]:
        """Fail the run on a disk error inside the block, and commit nothing after it."""
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            self.is_journalling = False
            self.fail(error)
