"""Writes, replaces and removes files so that no reader ever sees half of one."""

import errno
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
_UNSUPPORTED = (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL)
"""What a file system without `F_FULLFSYNC` answers, as network disks do."""


def write_whole(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write under a temporary name and rename. `durable` also waits for the disk."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                sync_descriptor(file.fileno())
        replace(partial, path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def sync_descriptor(descriptor: int) -> None:
    """Wait until an open file's data is on disk. Use this in place of `os.fsync`."""
    if sys.platform == "darwin":  # where `fsync` leaves the data in the drive's cache
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(descriptor)


def sync_file(path: Path) -> None:
    """Wait until what any process has written to the file is on disk."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        sync_descriptor(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Wait until the names in a folder are on disk. Windows and some file systems have no way to ask for that."""
    with suppress(OSError):
        sync_file(path)


def read_whole(path: Path) -> bytes:
    """Read a file that another process may be replacing."""
    return _when_released(path.read_bytes)


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def replace(source: Path, target: Path) -> None:
    _when_released(lambda: source.replace(target))


def remove(path: Path) -> None:
    _when_released(lambda: path.unlink(missing_ok=True))


def _when_released(action: Callable[[], T]) -> T:
    """Retry an action on a file: Windows refuses it while another process has the file open, or is renaming it."""
    for delay in _RETRY_DELAYS:
        try:
            return action()
        except PermissionError:
            time.sleep(delay)
    return action()
