"""A worker's access to the run's files: through the run folder where it sees it, else over HTTP."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from muster.core.data.file_names import LATE_FILE_SECONDS, is_durable, task_of
from muster.core.protocol.messages import Link
from muster.core.system.errors import DamagedFile
from muster.core.system.files import write_whole


class Exchange:
    def __init__(self, link: Link, folder: Path | None, wait: Callable[[str], None] | None) -> None:
        """Use `folder`, or HTTP if it is None. `wait(reason)` pauses briefly, and raises to give the task up.

        `wait` is None where no file can be late.
        """
        self._link = link
        self._folder = folder
        self._wait = wait
        self._task = ""
        self._deadline: float | None = None

    def begin(self, task: str) -> None:
        """Start a task. All of its files share one deadline for appearing."""
        self._task, self._deadline = task, None

    def write(self, name: str, data: bytes) -> str:
        if self._folder is None:
            self._link.upload(name, data)
        else:
            write_whole(self._folder / name, data, durable=is_durable(name))
        return name

    def read(self, name: str) -> bytes:
        """Read an announced file, from the folder or the coordinator. Wait if a network disk may show it late."""
        while True:
            if self._folder is not None:
                try:
                    return (self._folder / name).read_bytes()
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
            with suppress(FileNotFoundError):
                return self._link.download(name)
            if self._wait is None or not self._may_be_late(name):
                raise DamagedFile(f"{name} is missing from the run folder.")
            self._wait(f"waiting for {name} to appear")

    def _may_be_late(self, name: str) -> bool:
        """Return whether to keep waiting for a file. One from before the coordinator's last start is never late."""
        if self._task and self._task.partition(".")[0] != task_of(name).partition(".")[0]:
            return False
        self._deadline = self._deadline or time.monotonic() + LATE_FILE_SECONDS
        return time.monotonic() < self._deadline
