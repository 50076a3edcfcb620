"""Writes, replaces and removes files so that no reader ever sees half of one."""

import os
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
