"""Runs a worker as a process of its own: heartbeats, signals, a bounded exit and a small status app."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from flask import Flask, Response, jsonify

from muster.core.http.client import Client
from muster.core.http.server import LOOPBACK, Server, guarded_app, listen
from muster.core.protocol.messages import MAX_POLL_SECONDS
from muster.core.system import pulse
from muster.core.system.errors import MusterError, explain
from muster.core.system.processes import abandon, on_stop_signals
from muster.worker.service import Assignment, Service
from muster.worker.worker import Worker, WorkerOptions

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2.0


@dataclass(frozen=True)
class Contact:
    """How a worker reaches its coordinator, and how long it keeps to it."""

    url: str
    wait_seconds: float = 300.0
    """How long the coordinator may be out of reach before the worker exits."""
    stay: bool = False
    """Serve one run after another, and wait for each without limit."""
    status_port: int = 0
    awaits_dismissal: bool = False
    """Whether to ignore stop signals once joined. A scheduler signals all roles, and saving needs a learner."""

    @property
    def patience_seconds(self) -> float:
        return math.inf if self.stay else self.wait_seconds


class _Signalled(BaseException):
    """Raised after a stop signal, to end a wait for the coordinator. Tasks do not catch it as an error."""


class Daemon:
    def __init__(self, contact: Contact, options: WorkerOptions, build: Callable[[Assignment], Service]) -> None:
        self._client = Client(contact.url, options.folder, contact.patience_seconds, self._pause)
        self._new_worker = functools.partial(Worker, self._client, options, build)
        self._contact = contact
        self._worker = self._new_worker()
        self._signal: int | None = None
        self._exiting = threading.Event()
        self._finished = threading.Event()
        self._callers: list[threading.Thread] = []

    def run(self) -> int:
        """Serve until dismissed or signalled, and return the exit status."""
        server = Server(self._app(), listen(LOOPBACK, self._contact.status_port))
        server.start()
        log.info("This worker's own status is at %s/status.", server.url)
        self._start_caller(self._beat)
        threading.Thread(target=self._enforce_exit, name="exit watch", daemon=True).start()
        try:
            with closing(server), on_stop_signals(self._on_signal), suppress(_Signalled):
                self._serve_run()
                while self._contact.stay and self._signal is None:
                    self._await_next_run()
                    self._serve_run()
        finally:
            self._finished.set()
            for thread in self._callers:  # one that opens a connection during Python's own exit makes that fail
                thread.join(_GRACE_SECONDS)
        return self._exit_status

    def _start_caller(self, target: Callable[[], None]) -> None:
        """Start a thread that calls the coordinator, and that `run` waits for before it returns."""
        thread = threading.Thread(target=target, daemon=True)
        thread.start()
        self._callers.append(thread)

    @property
    def _exit_status(self) -> int:
        return 0 if self._signal is None else 128 + self._signal

    def _serve_run(self) -> None:
        with closing(self._worker) as worker:
            try:
                while worker.phase != "ended" and (self._signal is None or worker.holding):
                    worker.turn(MAX_POLL_SECONDS)
                    pulse.hold_to(worker.lease_seconds)
            except Exception as error:
                if not self._contact.stay:
                    raise
                log.error("%s", explain(error))
            finally:
                pulse.hold_to(0)
            worker.leave()
            if worker.phase == "ended" and worker.welcome:
                log.info("Run %s has ended. If it is resumed, it needs its workers again.", worker.welcome.run)

    def _await_next_run(self) -> None:
        """Wait until a coordinator is up other than the one that this worker served, or was refused by."""
        welcome = self._worker.welcome
        incarnation = (welcome or self._client.status()).incarnation
        self._worker = self._new_worker()
        self._worker.signals.activity = "waiting for the next run"
        log.info("Waiting for the next run.")
        while self._client.status().incarnation == incarnation:
            self._pause(1.0)

    def _beat(self) -> None:
        """Send heartbeats, and start the exit once the worker is dismissed."""
        last = time.monotonic()
        while not self._finished.wait(0.1):
            worker = self._worker
            if worker.phase == "ended" and not self._contact.stay:
                self._exiting.set()
            elif worker.phase != "ended" and time.monotonic() - last >= min(1.5, worker.lease_seconds / 4):
                last = time.monotonic()
                with suppress(MusterError):  # the main thread meets the same error, and reports it
                    worker.heartbeat()

    def _enforce_exit(self) -> None:
        """End the process soon after a signal or a dismissal, even if the main thread is stuck in an env step."""
        self._exiting.wait()
        if self._worker.holding and self._finished.wait(_GRACE_SECONDS):
            return
        self._start_caller(self._worker.leave)  # which also ends a parked poll
        if not self._finished.wait(_GRACE_SECONDS if self._worker.holding else 3 * _GRACE_SECONDS):
            abandon(self._exit_status)

    def _on_signal(self, number: int) -> None:
        if self._contact.awaits_dismissal and self._worker.welcome:
            return
        self._signal = number
        self._worker.wrap_up()
        self._exiting.set()

    def _pause(self, seconds: float) -> None:
        if self._signal is not None:
            raise _Signalled
        time.sleep(seconds)

    def _app(self) -> Flask:
        app = guarded_app(__name__, lambda: self._client.token)

        @app.get("/status")
        def status() -> Response:
            worker = self._worker
            return jsonify(
                name=worker.options.name,
                role=worker.options.role,
                run=worker.welcome and worker.welcome.run,
                tasks=worker.holding,
                activity=worker.signals.describe(),
            )

        return app
