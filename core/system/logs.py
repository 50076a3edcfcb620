"""Keeps what a process prints, within bounds."""

import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

MAX_LOG_BYTES = 5 * 2**20


def redirect_output(path: Path) -> None:
    """Send all that this process and its children print to a log, which is rotated once it is large."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115

    def rotate() -> None:
        while True:
            time.sleep(0.25)
            with suppress(OSError):
                if path.stat().st_size > MAX_LOG_BYTES:  # the writers keep it open, so it is cut in place
                    kept = tail(path, MAX_LOG_BYTES)
                    os.truncate(path, 0)
                    os.lseek(2, 0, os.SEEK_END)  # on Windows, children do not append: they share our position
                    path.with_suffix(".1.log").write_bytes(kept)

    threading.Thread(target=rotate, name="log rotation", daemon=True).start()


def tail(path: Path, size: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - size))
        return file.read(size)


def log_ending(log: Path) -> str:
    """Return the last lines of a crashed process's log, to append to a message about the crash."""
    with suppress(OSError):
        lines = tail(log, 4000).decode(errors="replace").splitlines()
        told = [line for line in lines if line and not line.startswith("Extension modules: ")]  # after a segfault
        if told:
            return f" The end of {log}:\n" + "\n".join(told[-15:])
    return ""
