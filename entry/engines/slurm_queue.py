"""Follows a Slurm job from the node that queued it, as the roles of a `Run`."""

import hashlib
import re
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from muster.core.data.folder import RunFolder, read_json
from muster.core.protocol.messages import Dispatch, Stop
from muster.core.protocol.status import Status
from muster.core.system.errors import MusterError
from muster.entry.engines.slurm import ERROR_FILE, Resources, ask, submit
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.remote import folder_status
from muster.entry.launch.request import Request
from muster.entry.launch.run import Roles
from muster.entry.terminal.display import Display

_QUEUE_SECONDS = 3.0


class QueuedRoles(Roles):
    """The roles of a run in a Slurm job. It is named after its folder, so a job that is queued already is found."""

    def __init__(self, request: Request, resources: Resources, display: Display) -> None:
        assert request.dir is not None
        self.folder, self.coordinator = RunFolder(request.dir), self
        self.metrics_offset = self.folder.progress()
        name = f"{request.dir.name}-{hashlib.sha256(bytes(request.dir)).hexdigest()[:8]}"
        self._job = (f"--name={name}", f"--user={psutil.Process().username()}", *resources.cluster_options)
        self._is_cancelled, self._asked_at = False, time.monotonic()
        self._earlier_incarnation: str | None = None
        """The incarnation of an earlier job's coordinator, whose last status is not this job's outcome."""
        if not self._is_queued():
            self.folder.make()
            (self.folder.path / ERROR_FILE).unlink(missing_ok=True)
            with suppress(MusterError):
                self._earlier_incarnation = read_json(self.folder.status).get("incarnation")
            output = str(request.dir / "slurm.out").replace("%", "%%")
            own = replace(resources, extra=[f"--output={output}", *resources.extra, f"--job-name={name}"])
            submit(request, own, display, dry_run=False)

    def status(self) -> Status:
        return folder_status(self.folder.path)[0]

    def stop(self, message: Stop) -> Dispatch:
        if not self._is_cancelled:
            ask("scancel", *self._job)
            self._is_cancelled = True
        return Dispatch(phase="stopping")

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        time.sleep(seconds)
        if time.monotonic() - self._asked_at < _QUEUE_SECONDS:
            return {}
        self._asked_at = time.monotonic()
        try:
            if self._is_queued():
                return {}
        except MusterError:  # Slurm's controller may be restarting, and its jobs go on
            return {}
        return {COORDINATOR: self._outcome()}

    def _outcome(self) -> ExitReport:
        with suppress(MusterError):
            status = self.status()
            if status.phase == "ended" and status.incarnation != self._earlier_incarnation:
                return ExitReport(0, status.model_dump_json())
        if error := read_json(self.folder.path / ERROR_FILE):
            return ExitReport(**error)
        text = f"Its job ended without an outcome. See {self.folder.path / 'slurm.out'}."
        return ExitReport(1, text, is_machine_fault=True)

    def _is_queued(self) -> bool:
        listing = ask("squeue", "--all", "--noheader", "--format=%i", *self._job)  # --all is for hidden partitions
        return re.search(r"(?m)^\s*\d", listing) is not None  # with --clusters, each cluster's name is printed too
