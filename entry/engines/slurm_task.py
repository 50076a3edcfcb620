"""The program that srun starts on each node: `LAYOUT CONFIG DIR HASH`. It keeps that node's workers alive."""

import os
import socket
import sys
from contextlib import closing
from pathlib import Path

from muster.core.data.folder import Address, RunFolder, read_json, read_record
from muster.core.system.errors import MusterError
from muster.core.system.processes import on_stop_signals
from muster.entry.engines.job import Job
from muster.entry.launch.children import ExitReport
from muster.entry.launch.failures import report_failure
from muster.entry.launch.node import Node
from muster.entry.launch.roles import log_to_folder, run_worker
from muster.entry.terminal.exits import fail
from muster.worker.daemon import Contact
from muster.worker.worker import WorkerOptions

_WATCH_SECONDS = 0.5


def run(job: Job, url: str, node: int, nodes: int) -> None:
    """Keep this node's workers alive until the run ends. On a signal, wait for the coordinator to dismiss them."""
    here = Node(job.folder, job.layout.system.heartbeat_timeout_seconds)
    with closing(here), on_stop_signals(lambda _: setattr(here, "is_ending", True)):
        for options in job.workers[node::nodes]:
            here.start(options.name, _work, job, url, options)
        while not job.folder.summary.exists():
            exit_reports = here.exit_reports(_WATCH_SECONDS)
            if not here.is_ending:
                report_failure(exit_reports, url, job.folder)


def _work(job: Job, url: str, options: WorkerOptions) -> ExitReport:
    log_to_folder(job.folder, options.name)
    return ExitReport(run_worker(Contact(url, awaits_dismissal=True), options))


def main(layout: str, config: str, path: str, sha256: str) -> None:
    folder = RunFolder(Path(path))
    try:
        if not folder.address.exists():
            raise MusterError(f"{path} is not there. Give a --dir on a disk that all nodes share.")
        job = Job.from_arguments(read_json(folder.config), layout, config, path, sha256)
        url = str(read_record(folder.address, Address).url_from_outside)
        run(job, url, int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
    except MusterError as error:
        fail(f"On {socket.gethostname()}: {error}", error.exit_status)


if __name__ == "__main__":
    main(*sys.argv[1:])
