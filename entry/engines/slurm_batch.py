"""The program of a Slurm job's batch script: `CONFIG DIR`, with the settings on standard input.

It keeps the coordinator and the workers' job step alive, and requeues the job when its time is nearly up.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from muster.core.http.client import Client
from muster.core.config.source import ConfigSource
from muster.core.system.errors import MusterError
from muster.core.data.folder import RunFolder
from muster.core.system.processes import abandon
from muster.core.http.server import listen, url_of
from muster.core.http.token import ensure_token
from muster.entry.launch.children import Farewell
from muster.entry.commands.options import exit_with, fail
from muster.entry.terminal.display import Display
from muster.entry.engines.job import COORDINATOR, Job
from muster.entry.launch.node import Node
from muster.entry.launch.run import watch

_EVERYWHERE = "0.0.0.0"


class _Roles(Node):
    def start_workers(self) -> None:
        self.start("srun", _run_step, self.job)


def _run_step(job: Job) -> Farewell:
    """One task on each node. If one dies the step ends, and a new one replaces all the workers."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # some clusters send scancel's signal to every process
    options = ["--kill-on-bad-exit", f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}", "--input=none"]
    options.append("--export=ALL")  # or the job's own --export=NONE would keep the thread counts from the workers
    task = [sys.executable, "-m", "muster.entry.engines.slurm_task", str(job.source.path), str(job.folder.path)]
    if exit_status := subprocess.call(["srun", *options, *task]):
        abandon(exit_status)
    return Farewell(0)


def run(job: Job, display: Display) -> None:
    with listen(_EVERYWHERE, 0) as free:
        port, near_url, url = free.getsockname()[1], url_of(free), url_of(free, from_outside=True)
    ensure_token(job.folder.path)
    progress, roles = job.folder.progress(), _Roles(job)
    signals: list[int] = []

    def on_signal(number: int, _: object) -> None:
        signals.append(number)
        roles.is_ending |= number != signal.SIGUSR1

    with closing(roles):
        for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
            signal.signal(number, on_signal)
        roles.start(COORDINATOR, job.coordinate, _EVERYWHERE, port)
        summary = watch(job, roles, Client(near_url, job.folder.path), url, signals, display)

    if summary.exit_status == 128 + signal.SIGUSR1 and not roles.is_ending:
        if job.folder.progress() == progress:
            raise MusterError("The time was up before the run got on, so it is not requeued. Give a longer --time.")
        display.say("The time limit is near. The job is being requeued, and will continue by itself.")
        if subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]):
            raise MusterError("Slurm would not requeue the job. Submit it again with --resume.")
    exit_with(summary)


def main(config: str, folder: str) -> None:
    try:
        run(Job(json.load(sys.stdin), ConfigSource.of(config), RunFolder(Path(folder))), Display())
    except MusterError as error:
        fail(str(error), error.exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
