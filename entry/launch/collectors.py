"""`muster collector --processes N`: several collectors under one command."""

import dataclasses

from muster.core.config.settings import SystemSettings
from muster.core.system.processes import on_stop_signals
from muster.entry.launch.children import ExitReport
from muster.entry.launch.node import DISMISSAL_SECONDS, Node
from muster.entry.launch.roles import log_as, run_worker
from muster.worker.daemon import Contact
from muster.worker.worker import WorkerOptions


def run_collectors(contact: Contact, options: WorkerOptions, processes: int) -> int:
    """Run the collectors, restarting any that crashes, until one fails or is dismissed. Return the exit status."""
    log_as(options.name)
    node = Node(None, SystemSettings().heartbeat_timeout_seconds)
    is_dismissed = False
    signals: list[int] = []
    try:
        for index in range(processes):
            name, port = f"{options.name}-{index}", contact.status_port and contact.status_port + index
            own = dataclasses.replace(contact, status_port=port), dataclasses.replace(options, name=name)
            node.start(name, _collect, *own)
        with on_stop_signals(signals.append):
            while not signals and not is_dismissed:
                for report in node.exit_reports(0.2).values():
                    if report.exit_status:
                        raise report.error()
                    is_dismissed = True
    finally:
        node.close(DISMISSAL_SECONDS if is_dismissed else 0)
    return 128 + signals[0] if signals else 0


def _collect(contact: Contact, options: WorkerOptions) -> ExitReport:
    return ExitReport(run_worker(contact, options))
