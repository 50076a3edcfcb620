"""A worker's side of the protocol: join, poll, report, and join again if the coordinator forgets it."""

import errno
import logging
import math
import os
import socket
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from muster.core.config.code import Json, other_code, restore_code, strip_code
from muster.core.config.section import validate
from muster.core.config.settings import SystemSettings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder, read_json
from muster.core.data.provenance import Provenance
from muster.core.http.client import Client, Unreachable
from muster.core.http.token import read_token
from muster.core.protocol import messages
from muster.core.protocol.messages import Dispatch, Failed, Failure, Forgotten, Link, Phase, Result, Role, Welcome
from muster.core.system.errors import (
    ConfigError,
    DamagedFile,
    Fatal,
    MachineFault,
    MusterError,
    NotFinite,
    explain,
    is_machine_fault,
)
from muster.worker.agreement import OwnFault, naming_missing_packages, other_versions, with_code_of_run
from muster.worker.exchange import Exchange
from muster.worker.service import Assignment, GaveUp, Service, WorkerSignals

log = logging.getLogger(__name__)

M = TypeVar("M", bound=messages.Heartbeat)

FRESH_POLL_SECONDS = 1.25
_IDLE_SECONDS = 0.1


@dataclass(frozen=True)
class WorkerOptions:
    role: Role
    name: str
    """The worker's name. A worker that joins under a name in use replaces its holder."""
    folder: Path | None = None
    """Where this machine sees the run folder, if not at the coordinator's path."""
    source: ConfigSource | None = None
    """The local config, which supplies code only."""
    envs: int | None = None
    eval_only: bool = False
    essential: bool = False
    """Whether a failure to set this worker up should end the run."""
    listen: tuple[str, int] | None = None
    """The address to listen on for external simulators, in place of the config's."""


class Worker:
    """Serves one run. One thread calls `turn` again and again; another may call `heartbeat` and `leave`."""

    def __init__(self, link: Link, options: WorkerOptions, build: Callable[[Assignment], Service]) -> None:
        self.options = options
        self.signals = WorkerSignals()
        self.phase: Phase = "running"
        self.holding: tuple[str, ...] = ()
        self.welcome: Welcome | None = None
        self.lease_seconds = 0.0
        """The heartbeat timeout of the run that this worker has joined."""
        self._link = link
        self._build = build
        self._source = options.source
        self._service: Service | None = None
        self._scratch = ExitStack()
        self._folder: Path | None = None
        self._exchange = Exchange(link, None, None)
        self._is_remote = isinstance(link, Client)
        self._id: str | None = None
        self._leaving = False
        self._serial = 0
        self._polled_at = -math.inf

    def turn(self, wait_seconds: float) -> None:
        """Work on the tasks in hand, report, and take the next one."""
        try:
            if self._id is None:
                self._enter()
            else:
                self._poll(self._id, wait_seconds)
        except Forgotten:
            self._id = None
            self._drop_tasks()

    def heartbeat(self) -> None:
        """Send a heartbeat, unless a recent poll has said the same already."""
        if (worker := self._id) is None:
            return
        if time.monotonic() - self._polled_at < min(FRESH_POLL_SECONDS, self.lease_seconds / 8):
            return
        try:
            self._follow(self._send(self._link.heartbeat, messages.Heartbeat, worker=worker).phase)
        except Forgotten:
            self.signals.wrap_up |= worker == self._id  # its next poll finds out the same, and it joins again
        except Unreachable:
            pass  # so does its next poll, which says so and keeps trying

    def wrap_up(self) -> None:
        """Report what is done, and take no further task."""
        self._leaving = self.signals.wrap_up = True

    def leave(self, failure: Failure | None = None) -> None:
        if self._id is not None:
            with suppress(MusterError):  # if this is lost, the coordinator notices the silence
                if self.signals.has_unconfirmed_news:
                    self._send(self._link.heartbeat, messages.Heartbeat, worker=self._id)
                self._send(self._link.leave, messages.Leave, worker=self._id, failure=failure)

    def close(self) -> None:
        service, self._service = self._service, None
        with self._scratch:
            if service is not None:
                service.close()

    def _poll(self, worker: str, wait_seconds: float) -> None:
        assert self._service is not None
        results = self._work(self._service) if self.holding else []
        finished = {result.task for result in results if result.done}
        unfinished = tuple(task for task in self.holding if task not in finished)
        wants_task = self._service.wants_task and not self._leaving
        if not unfinished and wants_task:
            self.signals.activity = "waiting for a task"
        elif not unfinished and not results and not self._leaving:  # it has no envs just now, and says so itself
            time.sleep(_IDLE_SECONDS)
        self._serial += 1
        self._polled_at = time.monotonic()
        dispatch = self._send(
            self._link.poll,
            messages.Poll,
            worker=worker,
            serial=self._serial,
            results=results,
            wants_task=wants_task,
            wait_seconds=0 if unfinished or self._leaving else wait_seconds,
        )
        self.signals.stopwatch.lap("waiting")
        self.holding = unfinished
        self._follow(dispatch.phase)
        if dispatch.task is not None:
            self.holding += (dispatch.task.id,)
            self._exchange.begin(dispatch.task.id)
            self._service.accept(dispatch.task)

    def _swap_notes(self, notes: messages.Notes, wait_seconds: float) -> dict[str, str] | None:
        self._serial += 1
        dispatch = self._send(
            self._link.poll,
            messages.Poll,
            worker=self._id or "",
            serial=self._serial,
            wants_task=False,
            wait_seconds=wait_seconds,
            notes=notes,
        )
        self._follow(dispatch.phase)
        return dispatch.notes

    def _work(self, service: Service) -> list[Result]:
        try:
            return service.work()
        except Forgotten:
            raise
        except GaveUp:
            self._drop_tasks()
            return []
        except Exception as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                error = MachineFault(f"The disk is full ({error}). Free some space, then continue with --resume.")
            if isinstance(error, Fatal | ConfigError | Unreachable):
                self.leave(_failure(error, fatal=not isinstance(error, Unreachable)))
                raise error from None
            failed = Failed(  # one error, however many tasks it ends
                task=self.holding[-1],
                error=explain(error),
                is_machine_fault=is_machine_fault(error),
                is_not_finite=isinstance(error, NotFinite),
            )
            log.info("Task %s failed: %s", failed.task, failed.error)
            self._drop_tasks()
            return [failed]

    def _enter(self) -> None:
        options, previous = self.options, self.welcome
        welcome = self._link.join(
            messages.Join(
                role=options.role,
                name=options.name,
                host=socket.gethostname(),
                pid=os.getpid(),
                envs=options.envs,
                eval_only=options.eval_only,
                run=previous.run if previous else self._run_in_folder(),
                seat=previous.seat if previous else None,
            )
        )
        system = validate(SystemSettings, welcome.config["system"], "system")
        self.lease_seconds = system.heartbeat_timeout_seconds
        self.welcome, self._id = welcome, welcome.worker
        self.signals.wrap_up = self._leaving
        self._follow(welcome.phase)
        if self.phase == "ended":
            return
        keeps_seat = previous is not None and previous.seat == welcome.seat
        is_unchanged = previous is not None and (previous.config, previous.code) == (welcome.config, welcome.code)
        if welcome.seat and keeps_seat and not is_unchanged:
            self.leave()  # its envs have to be rebuilt, and in the old seat they would replay their seeds
            self.welcome, self._id = welcome.model_copy(update={"seat": None}), None
            return
        log.info("Joined run %s as %s.", welcome.run, options.name)
        try:
            if self._service is None or not (keeps_seat and is_unchanged):  # otherwise it keeps its envs or networks
                self.close()
                with naming_missing_packages(welcome.provenance):
                    self._service = self._set_up(welcome, system)
            transport: Any = "http" if self._folder is None else "files"
            spaces, time_limit = self._service.spaces, self.signals.time_limit
            ready = messages.Ready(worker=welcome.worker, transport=transport, spaces=spaces, time_limit=time_limit)
            self._follow(self._link.ready(ready).phase)
        except (Forgotten, GaveUp):
            self.leave()
            self._id = None
        except OwnFault as error:
            self.signals.warn(f"could not start: {error}")
            self.leave(_failure(error, fatal=True) if options.essential else None)
            raise
        except Exception as error:
            self.leave(_failure(error, fatal=options.essential))
            raise
        self.signals.stopwatch.lap("start-up")

    def _set_up(self, welcome: Welcome, system: SystemSettings) -> Service:
        own = Provenance.here(welcome.provenance.packages, welcome.provenance.code)
        if warning := other_versions(own, welcome.provenance):
            self.signals.warn(warning, topic=warning)
        source = self._source
        if source is not None:
            source = self._source = with_code_of_run(source, welcome.code)
            self._scratch.enter_context(source.own_code.imported())
        try:
            config = restore_code(welcome.config, source.load().config if source else None)
        except ConfigError as error:
            raise OwnFault(str(error)) from None
        self._check_code(welcome.config, config)
        folder = self.options.folder or Path(welcome.folder)
        probe = RunFolder(folder).probe(welcome.incarnation)
        is_visible = os.access(probe, os.R_OK) and os.access(folder, os.W_OK)
        if system.transport == "files" and not is_visible:
            raise OwnFault(
                f"system.transport is 'files', but this machine cannot write to the run folder at {folder}. "
                "Say where it is mounted with --dir, or use transport='auto'."
            )
        self._folder = folder if is_visible and system.transport != "http" else None
        log.info("Files go through %s.", self._folder or "the coordinator, over HTTP")
        if not is_visible:
            scratch = tempfile.TemporaryDirectory(prefix=f"muster-{welcome.run}-", ignore_cleanup_errors=True)
            folder = Path(self._scratch.enter_context(scratch))
        self._exchange = Exchange(self._link, self._folder, self.signals.wait if self._is_remote else None)
        return self._build(
            Assignment(
                config=config,
                system=system,
                source=source,
                seat=welcome.seat,
                workspace=folder,
                exchange=self._exchange,
                signals=self.signals,
                recovery=lambda: self._link.recovery(messages.FromWorker(worker=self._id or "")),
                swap_notes=self._swap_notes,
                coordinator_url=self._link.url if isinstance(self._link, Client) else None,
                token=lambda: self._link.token if isinstance(self._link, Client) else read_token(folder),
                has_spaces=welcome.has_spaces,
                provenance=own.model_dump() | {"packages": welcome.provenance.packages | own.packages},
            )
        )

    def _check_code(self, sent: Json, own: Json) -> None:
        source = self.options.source
        if source is None or (source.path is None and not self._is_remote):  # it has the very same objects
            return
        found = other_code(sent, strip_code(own))
        used = [key for key in found if self.options.role == "collector" or not key.startswith("env.")]
        if used:
            raise OwnFault(
                f"This worker's config is not the run's: {'; '.join(f'{key} is {found[key]}' for key in used)}. "
                "Give it the run's config file. Each process runs that file for itself, so seed what it draws at "
                "random, and create what belongs to one process inside the env's factory."
            )

    def _run_in_folder(self) -> str | None:
        try:
            folder = self.options.folder
            return read_json(RunFolder(folder).address).get("run") if folder else None
        except DamagedFile:  # a coordinator that starts there writes it again
            return None

    def _follow(self, phase: Phase) -> None:
        if self.phase != "ended":
            self.phase = phase
        self.signals.wrap_up |= phase == "ended"
        self.signals.stopping = phase != "running"

    def _drop_tasks(self) -> None:
        self.holding = ()
        if self._service is not None:
            self._service.drop_tasks()

    def _send(self, route: Callable[[M], Dispatch], kind: type[M], **fields: Any) -> Dispatch:
        """Send a message that also says which tasks this worker holds, what it is doing, and its news."""
        fields |= {"calls": self.signals.calls.message()}
        with self.signals.sending_news() as news:
            return route(kind(holding=list(self.holding), activity=self.signals.describe(), **news, **fields))


def _failure(error: Exception, *, fatal: bool) -> Failure:
    return Failure(
        cause=explain(error),
        exit_status=2 if isinstance(error, ConfigError) else 1,
        fatal=fatal,
        is_machine_fault=is_machine_fault(error) or isinstance(error, Unreachable),
    )
