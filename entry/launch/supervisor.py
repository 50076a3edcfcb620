"""The process behind `muster run`: it starts each role, and brings back any that crashes.

It reads a pickled `Launch` from its parent for each run, and answers in lines of JSON: the run's folder, config
and URLs once the coordinator is up, and the coordinator's exit report at the end.
"""

import dataclasses
import gc
import json
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.core.config.code import Json, restore_code
from muster.core.config.layout import Layout
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.server import listen, url_of
from muster.core.protocol.status import Status
from muster.core.system.errors import MusterError
from muster.core.system.processes import abandon, is_alive, kill_tree, own_mark
from muster.entry.launch.children import COORDINATOR, Child, ExitReport, wait_for_any
from muster.entry.launch.failures import report_failure
from muster.entry.launch.layout import local_workers
from muster.entry.launch.local import Launch
from muster.entry.launch.node import Node
from muster.entry.launch.roles import log_to_folder, run_worker
from muster.policy.runtime.experiment import Experiment
from muster.worker.daemon import Contact
from muster.worker.worker import WorkerOptions

_WATCH_SECONDS = 0.2


def supervise(launch: Launch, answer: Callable[[Json], None]) -> ExitReport:
    """Keep a run's roles alive until it ends. The socket is held here, so a new coordinator has the same address."""
    with listen(launch.request.host, launch.request.port) as listener:
        is_up, tell_up = multiprocessing.Pipe(duplex=False)
        lease, url = launch.lease_seconds, url_of(listener)
        coordinator = Child(COORDINATOR, _coordinate, launch, listener, tell_up, lease_seconds=lease)
        while not is_up.poll(0.01):  # until it has the folder, nothing else may write there
            if wait_for_any([coordinator], 0):
                report = coordinator.exit_report()
                return report or ExitReport(1, f"The coordinator {coordinator.death}.", coordinator.was_killed)
        opened = json.loads(is_up.recv_bytes())
        folder = RunFolder(Path(opened["folder"]))
        same_run = dataclasses.replace(launch.request, dir=folder.path, resume=True)
        launch = dataclasses.replace(launch, config=opened["config"], request=same_run)
        answer(opened | {"url": url, "url_from_outside": url_of(listener, from_outside=True)})

        coordinator.arguments = launch, listener, None  # a restarted coordinator resumes the run
        node = Node(folder, lease)
        node.children.append(coordinator)
        for options in local_workers(Layout(**opened["layout"]), folder, source=None):
            node.start(options.name, _work, launch, listener, options)
        while COORDINATOR not in (reports := node.exit_reports(_WATCH_SECONDS)):
            if not is_alive(launch.parent_pid):
                abandon(1, own_mark())
            report_failure(reports, url, folder)
    node.close(patience_seconds=0.5)
    return reports[COORDINATOR]


def _coordinate(launch: Launch, listener: socket.socket, tell_up: Any) -> ExitReport:
    """Run the coordinator. Its report holds its last status, which a full disk may have kept out of the run folder."""
    experiment = Experiment.parse(restore_code(launch.config, _unpack(launch).load().config))
    experiment, folder = launch.request.locate(experiment)
    coordinator = Coordinator(experiment, folder, launch.code, resume=launch.request.resume, offer=launch.offer)
    log_to_folder(folder, COORDINATOR)
    opened = {
        "config": experiment.json,
        "layout": experiment.layout.model_dump(),
        "folder": str(folder.path),
        "metrics_offset": folder.progress(),
    }

    def on_status(_: Status) -> None:
        nonlocal tell_up
        if tell_up is not None:
            tell_up.send_bytes(json.dumps(opened).encode())
            tell_up = None

    return ExitReport(0, service.serve(coordinator, listener, on_status).model_dump_json())


def _work(launch: Launch, listener: socket.socket, options: WorkerOptions) -> ExitReport:
    with listener:
        contact = Contact(url_of(listener))
    assert options.folder is not None
    log_to_folder(RunFolder(options.folder), options.name)
    return ExitReport(run_worker(contact, dataclasses.replace(options, source=_unpack(launch))))


def _unpack(launch: Launch) -> ConfigSource:
    """Unpickle the config's source. Only the roles do, so that the supervisor stays safe to fork."""
    sys.path[:], sys.argv[:] = launch.sys_path, launch.argv
    launch.code.import_for_good()
    source, _ = pickle.loads(launch.source)
    assert isinstance(source, ConfigSource)
    return source


def main() -> None:
    gc.freeze()
    gc.enable()
    launches, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # or an env that reads it would wait for ever
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the config may print, and each role loads it again

    def answer(fields: Json) -> None:
        print(json.dumps(fields), file=answers, flush=True)

    try:
        while launches.peek(1):
            try:
                report = supervise(pickle.load(launches), answer)
            except MusterError as error:
                report = ExitReport.of(error)
            kill_tree(os.getpid(), own_mark())
            answer(report._asdict())
    except BrokenPipeError:  # the parent has gone
        pass
    except Exception:
        traceback.print_exc()
    finally:  # an ordinary exit would wait for the roles, and they for this process
        abandon(0, own_mark())


if __name__ == "__main__":
    main()
