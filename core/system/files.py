"""Writes, replaces and removes files so that no reader ever sees half of one."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_RETRY_DELAYS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


def write_whole(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write under a temporary name and rename. `durable` also waits for the disk."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        replace(partial, path)
    except OSError:
        with suppress(OSError):
            partial.unlink()
        raise


def sync_file(path: Path) -> None:
    """Wait until what any process has written to it is on disk."""
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Wait until the names in it are on disk. Windows and some file systems have no way to ask for that."""
    with suppress(OSError):
        sync_file(path)


def read_whole(path: Path) -> bytes:
    """For a file that may be being replaced."""
    return _when_released(path.read_bytes)


def partial_path(path: Path) -> Path:
    return path.with_name(path.name + ".partial")


def replace(source: Path, target: Path) -> None:
    _when_released(lambda: source.replace(target))


def remove(path: Path) -> None:
    _when_released(lambda: path.unlink(missing_ok=True))


def _when_released(action: Callable[[], T]) -> T:
    """Windows refuses to rename or delete a file that another process has open, and to open one meanwhile."""
    for delay in _RETRY_DELAYS:
        try:
            return action()
        except PermissionError:
            time.sleep(delay)
    return action()
