"""Runs one role in a Compose container: `entrypoint.py ROLE ARGUMENTS...` is `muster ROLE ARGUMENTS...`.

It adds what a Compose file cannot say:

- The role runs as the owner of the checkout or the project, so that the run folder belongs to that user.
- A coordinator is restarted if it crashes, but not if it chose to exit, since it has dismissed its workers
  by then. Docker's restart policies cannot tell the two apart.
- A worker goes when the coordinator's container has gone, even if it started too late to be dismissed. One that
  was dismissed goes no sooner, or `up --exit-code-from coordinator` would cut the coordinator short.
- A role that is restarted or added runs the code that the coordinator's container began with, whatever was edited.
- A project does not start in an image that was built from other lists of packages than it has now.
"""

import fcntl
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import IO

PROJECT, CONFIGS, RUNS = Path("/muster"), Path("/muster/configs"), Path("/muster/runs")
BUILT = Path("/built")
"""In a project's image, the lists of packages that it was built from."""
PRESENCE = Path("/run/muster/coordinator.lock")
"""On a volume that the containers share. The coordinator's container holds a lock on it while it lives."""
CODE = PRESENCE.with_name("code.json")

MAX_CRASHES, CRASH_WINDOW_SECONDS = 5, 300
ABSENCE_SECONDS = 5
REBUILD = "Run: docker compose up --build"


class Role:
    """The `muster` process. It is passed the signals that stop the container."""

    def __init__(self, arguments: list[str]) -> None:
        self.is_stopping = False
        self._command = ["muster", *arguments]
        self.start()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda received, _: self.stop(received))

    def start(self) -> None:
        self.process = subprocess.Popen(self._command)

    def stop(self, number: int) -> None:
        self.is_stopping = True
        self.process.send_signal(number)

    def wait(self, seconds: float | None = None) -> int:
        code = self.process.wait(seconds)
        return 128 - code if code < 0 else code


def become_owner() -> None:
    mounted = (CONFIGS if CONFIGS.exists() else PROJECT).stat()
    RUNS.mkdir(exist_ok=True)
    for folder in (RUNS, CODE.parent):
        if folder.stat().st_uid == 0:  # it has just been made
            os.chown(folder, mounted.st_uid, mounted.st_gid)
    os.setgroups([])
    os.setgid(mounted.st_gid)
    os.setuid(mounted.st_uid)
    # The image has no account with this id, and torch asks for a user's name and a home for its caches.
    os.environ.update(USER="muster", HOME=tempfile.mkdtemp(prefix="home-"), MUSTER_CODE_FILE=str(CODE))


def coordinate(arguments: list[str], presence: IO[str]) -> int:
    for built in BUILT.glob("*.txt"):
        if built.read_bytes() != (PROJECT / built.name).read_bytes():
            print(f"Error: {built.name} has changed since the image was built. {REBUILD}", file=sys.stderr)
            return 2
    fcntl.flock(presence, fcntl.LOCK_EX)
    CODE.unlink(missing_ok=True)
    role = Role(arguments)
    crashes: list[float] = []
    while True:
        status = role.wait()
        if role.process.returncode >= 0 or role.is_stopping:
            return status
        now = time.monotonic()
        crashes = [*(at for at in crashes if now - at < CRASH_WINDOW_SECONDS), now]
        death = f"The coordinator was killed by signal {status - 128}"
        if len(crashes) == MAX_CRASHES:
            print(f"{death}. That makes {MAX_CRASHES} crashes within minutes, so it stays down.", file=sys.stderr)
            return status
        print(f"{death}. It is being restarted.", file=sys.stderr)
        role.start()


def work(arguments: list[str], presence: IO[str]) -> int:
    role = Role(arguments)
    seen_at = time.monotonic()
    while time.monotonic() - seen_at < ABSENCE_SECONDS:
        with suppress(subprocess.TimeoutExpired):
            status = role.wait(1)
            while status == 0 and not role.is_stopping and is_locked(presence):
                time.sleep(0.1)
            return status
        if is_locked(presence):
            seen_at = time.monotonic()
    print("The coordinator's container has stopped, so this worker stops too.", file=sys.stderr)
    role.stop(signal.SIGTERM)
    role.wait()
    return 0


def is_locked(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


def main(arguments: list[str]) -> int:
    with PRESENCE.open("a") as presence:
        become_owner()
        return (coordinate if arguments[0] == "coordinator" else work)(arguments, presence)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
