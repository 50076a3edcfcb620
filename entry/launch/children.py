"""Starts roles as child processes, tells a crash from a chosen exit, and ends one that has stopped running.

Use it only in a process of Muster's own that has one thread and has run no tensor operation: on Linux the
children are forks, so that torch is imported once for all of them.
"""

import json
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import Any, NamedTuple

from muster.core.http.client import Unreachable
from muster.core.system.errors import MachineFault, MusterError, error_for, explain, is_machine_fault
from muster.core.system.processes import abandon, describe_exit, exit_with_parent, kill_tree
from muster.core.system.pulse import Pulse, start_beating

log = logging.getLogger(__name__)

COORDINATOR = "coordinator"

_CONTEXT: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
_END_SECONDS = 8.0
_MAX_HANDLES = 60
"""The most pipes to wait on at once. Windows allows 63."""
_SIGNALS_FROM_OUTSIDE = (1, 2, 9, 15)
"""SIGHUP, SIGINT, SIGKILL and SIGTERM. Others, such as SIGSEGV, come from the process's own code."""
_STUCK_ADVICE = (
    "It was suspended, or in a call that keeps Python's GIL. If that is an env's, set env.manager='process'. "
    "Otherwise raise the limit."
)


class ExitReport(NamedTuple):
    """How a role ended. The text is its error, or a coordinator's last status."""

    exit_status: int
    text: str = ""
    is_machine_fault: bool = False

    @classmethod
    def of(cls, error: Exception) -> "ExitReport":
        exit_status = error.exit_status if isinstance(error, MusterError) else 1
        return cls(exit_status, explain(error), is_machine_fault(error) or isinstance(error, Unreachable))

    def error(self) -> MusterError:
        """Return the error to raise in this process for a role that failed in another."""
        return MachineFault(self.text) if self.is_machine_fault else error_for(self.exit_status, self.text)


class Child:
    def __init__(self, name: str, main: Callable[..., ExitReport], *arguments: Any, lease_seconds: float) -> None:
        self.name, self.arguments = name, arguments
        self._main, self._lease_seconds = main, lease_seconds
        self.start()

    def start(self, leases: int = 1) -> None:
        """Start the process, which counts as stuck after a silence of this many leases."""
        self.pipe, far_end = _CONTEXT.Pipe(duplex=False)
        self._pulse, self._was_stuck, self._leases = Pulse(_CONTEXT, self._lease_seconds), False, leases
        arguments = far_end, self._pulse.shared, os.getpid(), self._main, self.arguments
        self.process = _CONTEXT.Process(target=_run, args=arguments)
        self.process.start()
        far_end.close()

    def end_if_stuck(self) -> None:
        """Kill the child if its pulse has stopped. The caller treats that as a crash."""
        if not self._was_stuck and not self.is_done and self._pulse.has_stopped(self.process.pid, self._leases):
            self._was_stuck = True
            kill_tree(self.process.pid)
            log.warning("%s %s. %s", self.name, self.death, _STUCK_ADVICE)

    def exit_report(self) -> ExitReport | None:
        """Return the report of a child that is done, or None if it crashed. Kill whatever it left running."""
        exit_report = None
        with suppress(EOFError, OSError):
            if self.pipe.poll():
                exit_report = ExitReport(*json.loads(self.pipe.recv_bytes()))
        kill_tree(self.process.pid)
        self.process.join()
        return exit_report

    @property
    def death(self) -> str:
        """How the child died, as the predicate of a sentence."""
        if self._was_stuck:
            return f"was ended for a silence of over {self._pulse.lease_seconds:g} s (system.heartbeat_timeout_seconds)"
        return describe_exit(self.process.exitcode)

    @property
    def was_killed(self) -> bool:
        """Whether something outside the child ended it: an operator, a scheduler, or the kernel for lack of memory."""
        return any(self.process.exitcode in (-number, 128 + number) for number in _SIGNALS_FROM_OUTSIDE)

    @property
    def is_done(self) -> bool:
        """Whether the child has exited, or is sending its report, which may be too long to fit in the pipe."""
        try:
            return self.process.exitcode is not None or bool(self.pipe.poll())
        except OSError:  # how Windows says that the other end has closed
            return True


def wait_for_any(children: Collection[Child], seconds: float) -> list[Child]:
    """Wait up to `seconds` for a child to be done, and return all that are. Only the first 60 cut the wait short."""
    multiprocessing.connection.wait([child.pipe for child in children][:_MAX_HANDLES], seconds)
    for child in children:
        child.end_if_stuck()
    return [child for child in children if child.is_done]


def end_all(children: Collection[Child], patience_seconds: float = 0) -> None:
    """Wait for the children to exit by themselves, then send them SIGTERM, then kill what is left."""
    _wait_for_all(children, patience_seconds)
    for child in children:
        child.process.terminate()
    _wait_for_all(children, _END_SECONDS)
    for child in children:
        kill_tree(child.process.pid)
        child.process.join()


def _wait_for_all(children: Collection[Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (running := [child for child in children if not child.is_done]) and time.monotonic() < deadline:
        wait_for_any(running, 0.05)


def _run(pipe: Any, pulse: Any, parent_pid: int, main: Callable[..., ExitReport], arguments: tuple[Any, ...]) -> None:
    if sys.platform != "win32":
        os.setsid()  # whatever it starts can then be found, even after it has died
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent(parent_pid)
    start_beating(pulse)
    try:
        exit_report = main(*arguments)
    except Exception as error:
        exit_report = ExitReport.of(error)
    pipe.send_bytes(json.dumps(exit_report).encode())
    abandon(exit_report.exit_status)
