"""Follows a Slurm job from the node that queued it, as the roles of a `Run`."""

import getpass
import hashlib
import time
from contextlib import suppress
from dataclasses import replace

from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Dispatch, Stop
from muster.core.protocol.status import Status
from muster.core.system.errors import MusterError
from muster.entry.engines.slurm import Resources, ask, submit
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.remote import folder_status
from muster.entry.launch.request import Request
from muster.entry.launch.run import Roles
from muster.entry.terminal.display import Display

_QUEUE_SECONDS = 3.0


class QueuedRoles(Roles):
    """The job is named after its folder, so one that is still in the queue is followed and not queued again."""

    def __init__(self, request: Request, resources: Resources, display: Display) -> None:
        assert request.dir is not None
        self.folder, self.coordinator = RunFolder(request.dir), self
        self.metrics_offset = self.folder.progress()
        name = f"{request.dir.name}-{hashlib.sha256(bytes(request.dir)).hexdigest()[:8]}"
        self._job, self._is_cancelled = (f"--name={name}", f"--user={getpass.getuser()}"), False
        self._asked_at = time.monotonic()
        if not self._is_queued():
            self.folder.make()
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
        with suppress(MusterError):
            if (status := self.status()).phase == "ended":
                return {COORDINATOR: ExitReport(0, status.model_dump_json())}
        return {COORDINATOR: ExitReport(1, f"Its job ended without an outcome. See {self.folder.path / 'slurm.out'}.")}

    def close(self) -> None:
        """The job has ended."""

    def _is_queued(self) -> bool:
        return bool(ask("squeue", "--noheader", "--format=%i", *self._job))
