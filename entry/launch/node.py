"""The roles on one machine, and the one rule by which a role that has crashed is brought back."""

import logging
import time
from collections.abc import Callable
from typing import Any

from muster.core.data.folder import RunFolder
from muster.core.system.logs import log_ending
from muster.entry.launch.children import COORDINATOR, Child, ExitReport, end_all, wait_for_any

log = logging.getLogger(__name__)

MAX_CRASHES = 5
DISMISSAL_SECONDS = 3.0
"""How long dismissed workers get to close their envs."""
_WINDOW_SECONDS = 300


class RestartPolicy:
    """A role is brought back until it has crashed `MAX_CRASHES` times with no progress in between."""

    def __init__(self, folder: RunFolder | None) -> None:
        """Count progress by the growth of the folder's metrics. With no folder, counts restart every few minutes."""
        self._folder = folder
        self._crashes: dict[str, tuple[object, int]] = {}

    def count_crash(self, name: str) -> int:
        progress = self._folder.progress() if self._folder else time.monotonic() // _WINDOW_SECONDS
        before, count = self._crashes.get(name, (None, 0))
        self._crashes[name] = progress, count + 1 if progress == before else 1
        return self._crashes[name][1]

    def refusal(self, name: str, death: str, *, is_machine_fault: bool) -> ExitReport | None:
        """Return a report that says why a role is not restarted after its latest crash, or None if it may be."""
        if self._crashes[name][1] < MAX_CRASHES:
            return None
        ending = log_ending(self._folder.logs / f"{name}.log") if self._folder else ""
        subject = "It" if self._folder and name != COORDINATOR else name  # a coordinator names a worker that failed
        text = f"{subject} {death}. That makes {MAX_CRASHES} crashes with no training progress in between.{ending}"
        return ExitReport(1, text, is_machine_fault)


class Node:
    def __init__(self, folder: RunFolder | None, lease_seconds: float) -> None:
        self.is_ending = False
        """Set once the scheduler is ending the job. No child is restarted after that."""
        self.children: list[Child] = []
        self._folder, self._lease_seconds, self._restarts = folder, lease_seconds, RestartPolicy(folder)

    def start(self, name: str, main: Callable[..., ExitReport], *arguments: Any) -> None:
        self.children.append(Child(name, main, *arguments, lease_seconds=self._lease_seconds))

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        """Restart crashed or signalled children, and return the reports of those that have gone for good, by name."""
        gone = {}
        for child in wait_for_any(self.children, seconds):
            report = child.exit_report()
            if child.name != COORDINATOR and self._folder and self._folder.summary.exists():
                report = ExitReport(0)
            elif report is None or report.exit_status > 128:
                report = self._restart(child)
            if report is not None:
                self.children.remove(child)
                gone[child.name] = report
        return gone

    def close(self, patience_seconds: float = DISMISSAL_SECONDS) -> None:
        end_all(self.children, patience_seconds)

    def _restart(self, child: Child) -> ExitReport | None:
        """Restart a crashed child. Return None if it was restarted, or else a report that says why not."""
        if self.is_ending:
            return ExitReport(1, f"It {child.death} as the job was ending.", is_machine_fault=True)
        crashes = self._restarts.count_crash(child.name)
        refusal = self._restarts.refusal(child.name, child.death, is_machine_fault=child.was_killed)
        if refusal is None:
            log.info("%s %s. It is being restarted.", child.name, child.death)
            child.start(leases=2 ** (crashes - 1))  # its silence may be a slow first step
        return refusal
