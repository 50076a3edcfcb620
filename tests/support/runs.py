"""Starts real runs, and waits on them."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from muster.core.system.errors import MusterError
from muster.entry.launch.remote import find_status

ROOT = Path(__file__).parents[2]


def wait_until(condition, seconds=90, what=None):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what or condition}"
        time.sleep(0.05)
    return value


def wait_for_status(target, condition):
    """The first live status of a run folder or URL that meets the condition."""

    def look():
        try:
            status, client = find_status(str(target))
        except MusterError:
            return None
        return status if client and condition(status) else None

    return wait_until(look, what=f"a status of {target}")


def metrics(folder, kind):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["kind"] == kind]


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


class Command:
    """A `muster` command in a process of its own. Its output and errors go to one file."""

    def __init__(self, arguments, cwd, log, env=None, prefix=()):
        self.log = log
        self._family = set()
        with log.open("wb") as file:
            self.process = psutil.Popen(
                [*prefix, sys.executable, "-m", "muster.entry", *map(str, arguments)],
                cwd=cwd,
                env=os.environ | {"PYTHONPATH": str(ROOT)} | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=subprocess.STDOUT,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        """Every descendant that it has now, or had at an earlier call."""
        if self.process.poll() is None:
            self._family.update(self.process.children(recursive=True))
        return self._family

    def finish(self, expected=0, seconds=180):
        """Waits for the exit status, and returns the output."""
        assert self.process.wait(seconds) == expected, self.output
        return self.output

    def kill(self):
        for process in [*self.family(), self.process]:
            if is_running(process):
                process.kill()
        self.process.wait()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
