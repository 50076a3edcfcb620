"""`muster collector --processes N`: several collectors under one command."""

import dataclasses
import logging
import time

from muster.worker.daemon import Contact
from muster.core.system.errors import MusterError, error_for
from muster.core.system.processes import on_stop_signals
from muster.worker.worker import WorkerOptions
from muster.entry.launch.children import MAX_CRASHES, Child, Farewell, end_all, wait_for_any
from muster.entry.launch.roles import log_as, run_worker

log = logging.getLogger(__name__)

_DISMISSAL_SECONDS = 3.0
"""One that was restarted just as the run ended finds no coordinator to dismiss it."""


def run_collectors(contact: Contact, options: WorkerOptions, processes: int) -> int:
    """One that crashes is brought back. One that fails, or is dismissed, ends them all. Returns the exit status."""
    log_as(options.name)
    signals: list[int] = []
    children = []
    exit_statuses: list[int] = []
    try:
        for index in range(processes):
            name = f"{options.name}-{index}"
            port = contact.status_port and contact.status_port + index
            own = dataclasses.replace(contact, status_port=port), dataclasses.replace(options, name=name)
            children.append(Child(name, _collect, *own))
        with on_stop_signals(signals.append):
            while children and not signals and 0 not in exit_statuses:
                for child in wait_for_any(children, 0.2):
                    if (farewell := child.farewell()) is None:
                        _restart(child)
                    elif farewell.text:
                        raise error_for(farewell.exit_status, farewell.text)
                    else:
                        children.remove(child)
                        exit_statuses.append(farewell.exit_status)
    finally:
        end_all(children, _DISMISSAL_SECONDS if 0 in exit_statuses else 0)
    return 128 + signals[0] if signals else min(exit_statuses)


def _collect(contact: Contact, options: WorkerOptions) -> Farewell:
    return Farewell(run_worker(contact, options))


def _restart(child: Child) -> None:
    death = f"{child.name} {child.death}"
    if not child.may_restart(progress=time.monotonic() // 300):
        raise MusterError(f"{death}, and has died {MAX_CRASHES} times within minutes.")
    log.warning("%s. It is being restarted.", death)
    child.start()
