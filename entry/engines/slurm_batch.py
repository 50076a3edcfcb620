"""The program of a Slurm job's batch script: `LAYOUT CONFIG DIR HASH`, with the settings on standard input.

It keeps the coordinator and the workers' job step alive, and requeues the job when its time is nearly up.
"""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from muster.core.data.folder import write_json
from muster.core.http.client import Client
from muster.core.http.server import listen, url_of
from muster.core.http.token import ensure_token
from muster.core.system.errors import MusterError
from muster.core.system.processes import RUN_MODULE, abandon
from muster.entry.engines.job import Job
from muster.entry.engines.slurm import ERROR_FILE
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.node import Node
from muster.entry.launch.request import has_finished
from muster.entry.launch.run import Roles, Run
from muster.entry.terminal.banner import banner
from muster.entry.terminal.display import Display
from muster.entry.terminal.exits import exit_with, fail

_EVERYWHERE = "0.0.0.0"
_STEP = "srun"


class _JobRoles(Roles):
    def __init__(self, job: Job, display: Display) -> None:
        with listen(_EVERYWHERE, 0) as free:
            self.port, near_url, self._url = free.getsockname()[1], url_of(free), url_of(free, from_outside=True)
        ensure_token(job.folder.path)
        self.folder, self.coordinator = job.folder, Client(near_url, job.folder.path)
        self.node = Node(job.folder, job.layout.system.heartbeat_timeout_seconds)
        self._job, self._display = job, display

    def on_first_answer(self) -> None:
        self._display.announce(banner(self._job.layout, self.folder, self._url))
        self.node.start(_STEP, _run_step, self._job)

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        reports = self.node.exit_reports(seconds)
        if _STEP in reports:  # the workers report their own failures, so the step's are the cluster's
            reports[_STEP] = reports[_STEP]._replace(is_machine_fault=True)
        return reports

    def close(self) -> None:
        self.node.close()


def _run_step(job: Job) -> ExitReport:
    """Run the job step, with a task on each node. If a task dies, the step ends and a new one replaces all workers."""
    signal.signal(signal.SIGTERM, lambda *_: None)  # some clusters send scancel's signal to every process
    options = ["--kill-on-bad-exit", f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}", "--input=none"]
    options.append("--export=ALL")  # or the job's own --export=NONE would keep the thread counts from the workers
    task = [sys.executable, "-c", RUN_MODULE, "muster.entry.engines.slurm_task"]
    if exit_status := subprocess.call(["srun", *options, *task, *job.arguments]):
        abandon(exit_status)
    return ExitReport(0)


def run(job: Job, display: Display) -> None:
    job.save_code()
    progress, roles = job.folder.progress(), _JobRoles(job, display)
    handle = Run(roles, display)

    def on_signal(number: int, _: object) -> None:
        handle.interrupt(number)
        roles.node.is_ending |= number != signal.SIGUSR1

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, on_signal)
    roles.node.start(COORDINATOR, job.coordinate, _EVERYWHERE, roles.port)
    summary = handle.wait(handles_signals=False)

    if summary.exit_status == 128 + signal.SIGUSR1 and not roles.node.is_ending:
        if job.folder.progress() == progress:
            raise MusterError(
                "The time limit came before any training progress, so the job is not requeued. Raise --time."
            )
        display.say("The time limit is near. The job is being requeued, and will continue by itself.")
        if subprocess.call(["scontrol", "requeue", os.environ["SLURM_JOB_ID"]]):
            raise MusterError("Slurm would not requeue the job. Submit it again with --resume.")
    if has_finished(job.folder):
        job.code_copy.unlink(missing_ok=True)
    exit_with(summary)


def main(layout: str, config: str, folder: str, sha256: str = "") -> None:
    try:
        run(Job.from_arguments(json.load(sys.stdin), layout, config, folder, sha256), Display())
    except MusterError as error:
        with suppress(OSError):
            write_json(Path(folder, ERROR_FILE), ExitReport.of(error)._asdict())
        fail(str(error), error.exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
