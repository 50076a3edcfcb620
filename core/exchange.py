"""A worker's access to the run's files: through the run folder where it sees it, else over HTTP."""

import errno
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from muster.core.errors import DamagedFile
from muster.core.files import write_whole
from muster.core.messages import Link

LATE_FILE_SECONDS = 70.0  # NFS may remember "no such file" for a minute


def file_name(folder: str, task: str, label: object) -> str:
    """A name that is used once. While the task's lease lasts, the coordinator leaves such files alone."""
    return f"{folder}/{task}-{label}.safetensors"


def task_of(name: str) -> str:
    return name.partition("/")[2].partition("-")[0]


def is_durable(name: str) -> bool:
    """Whether the file has to be on the disk before it is announced. A run can do without a fragment."""
    return not name.startswith("fragments/")


class Exchange:
    def __init__(self, link: Link, folder: Path | None, wait: Callable[[str], None]) -> None:
        """`wait(reason)` pauses for a moment, and raises if the worker should give the task up."""
        self._link = link
        self._folder = folder
        self._wait = wait

    def write(self, name: str, data: bytes) -> str:
        if self._folder is None:
            self._link.upload(name, data)
        else:
            write_whole(self._folder / name, data, durable=is_durable(name))
        return name

    def read(self, name: str, patience_seconds: float = LATE_FILE_SECONDS) -> bytes:
        """An announced file. A network disk may show it late, and the coordinator may see it sooner."""
        deadline = time.monotonic() + patience_seconds
        while True:
            if self._folder is not None:
                try:
                    return (self._folder / name).read_bytes()
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
            with suppress(FileNotFoundError):
                return self._link.download(name)
            if time.monotonic() >= deadline:
                raise DamagedFile(f"{name} is missing from the run folder.")
            self._wait(f"waiting for {name} to appear")
