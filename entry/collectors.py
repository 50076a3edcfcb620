"""`muster collector --processes N`: several collectors under one command."""

import dataclasses
import logging
import time

from muster.core.daemon import Contact
from muster.core.errors import MusterError, error_for
from muster.core.processes import describe_exit, on_stop_signals
from muster.core.worker import WorkerOptions
from muster.entry.children import MAX_CRASHES, Child, Farewell, end_all, wait_for_any
from muster.entry.roles import run_worker

log = logging.getLogger(__name__)


def run_collectors(contact: Contact, options: WorkerOptions, processes: int) -> int:
    """One that crashes is brought back, and one that fails ends them all. Returns the exit status."""
    signals: list[int] = []
    children = []
    try:
        for index in range(processes):
            name = f"{options.name}-{index}"
            port = contact.status_port and contact.status_port + index
            own = dataclasses.replace(contact, status_port=port), dataclasses.replace(options, name=name)
            children.append(Child(name, _collect, *own))
        with on_stop_signals(signals.append):
            while children and not signals:
                for child in wait_for_any(children, 0.2):
                    if (farewell := child.farewell()) is None:
                        _restart(child)
                    elif farewell.text:
                        raise error_for(farewell.exit_status, farewell.text)
                    else:
                        children.remove(child)
    finally:
        end_all(children)
    return 128 + signals[0] if signals else 0


def _collect(contact: Contact, options: WorkerOptions) -> Farewell:
    return Farewell(run_worker(contact, options))


def _restart(child: Child) -> None:
    death = f"{child.name} {describe_exit(child.process.exitcode)}"
    if not child.may_restart(progress=time.monotonic() // 300):
        raise MusterError(f"{death}, and has died {MAX_CRASHES} times within minutes.")
    log.warning("%s. It is being restarted.", death)
    child.start()
