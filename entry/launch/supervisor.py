"""The process behind `muster run`: it starts each role, and brings back any that crashes.

It reads one pickled `Order` from its parent, and answers in lines of JSON: the run's folder, config and URLs
once the coordinator is up, and the coordinator's farewell at the end.
"""

import dataclasses
import json
import multiprocessing
import os
import pickle
import socket
import sys
import traceback
from pathlib import Path
from typing import IO, Any

from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.core.config.code import restore_code
from muster.core.config.source import ConfigSource
from muster.worker.daemon import Contact
from muster.core.system.errors import MusterError
from muster.core.data.folder import RunFolder
from muster.core.system.processes import abandon, is_alive, own_mark
from muster.core.http.server import listen, url_of
from muster.core.config.settings import SystemSettings
from muster.core.protocol.status import Status
from muster.worker.worker import WorkerOptions
from muster.entry.launch.children import Child, Farewell, end_all, wait_for_any
from muster.entry.launch.failures import report_failure
from muster.entry.launch.local import Order
from muster.entry.launch.layout import local_workers
from muster.entry.launch.roles import log_to_folder, run_worker
from muster.policy.runtime.experiment import Experiment

_WATCH_SECONDS = 0.2


class Supervisor:
    def __init__(self, order: Order, answers: IO[str]) -> None:
        self._order, self._answers = order, answers
        self._workers: list[Child] = []

    def run(self) -> None:
        """The socket is held here, so that a new coordinator answers at the old one's address."""
        try:
            with listen(self._order.request.host, self._order.request.port) as listener:
                farewell = self._supervise(listener)
        except MusterError as error:
            farewell = Farewell(error.exit_status, str(error))
        end_all(self._workers, patience_seconds=0.5)
        self._answer(**farewell._asdict())

    def _supervise(self, listener: socket.socket) -> Farewell:
        order = self._order
        is_up, tell_up = multiprocessing.Pipe(duplex=False)
        lease = SystemSettings.model_validate(order.config.get("system", {})).heartbeat_timeout_seconds
        coordinator = Child("coordinator", _coordinate, order, listener, tell_up, lease_seconds=lease)
        while not is_up.poll(0.01):  # until it has the folder, nothing else may write there
            if wait_for_any([coordinator], 0):
                return coordinator.farewell() or Farewell(1, f"The coordinator {coordinator.death}.")
        opened = json.loads(is_up.recv_bytes())
        self._folder = RunFolder(Path(opened["folder"]))
        same_run = dataclasses.replace(order.request, dir=self._folder.path, resume=True)
        order = dataclasses.replace(order, config=opened["config"], request=same_run)
        self._answer(url=url_of(listener), url_from_outside=url_of(listener, from_outside=True), **opened)
        for options in local_workers(order.config, self._folder, source=None):
            self._workers.append(Child(options.name, _work, order, listener, options, lease_seconds=lease))

        while is_alive(order.parent_pid):
            # One at a time, the coordinator first: once it has ended, no worker's exit needs an answer.
            for child in wait_for_any([coordinator, *self._workers], _WATCH_SECONDS)[:1]:
                farewell = child.farewell()
                if child is not coordinator:
                    self._after_worker(child, farewell, url_of(listener))
                elif farewell is not None:
                    return farewell
                elif last := coordinator.restart(self._folder, order, listener, None):
                    return last._replace(text=f"coordinator: {last.text}")
        abandon(1, own_mark())

    def _after_worker(self, worker: Child, farewell: Farewell | None, url: str) -> None:
        if self._folder.summary.exists():
            farewell = Farewell(0)
        elif farewell is None or farewell.exit_status > 128:
            farewell = worker.restart(self._folder)
        if farewell is not None:
            self._workers.remove(worker)
            report_failure({worker.name: farewell}, url, self._folder)

    def _answer(self, **fields: Any) -> None:
        print(json.dumps(fields), file=self._answers, flush=True)


def _coordinate(order: Order, listener: socket.socket, tell_up: Any) -> Farewell:
    """Its farewell is its last status, which a full disk may have kept out of the run folder."""
    experiment = Experiment.parse(restore_code(order.config, _unpack(order).load().config))
    folder = order.request.folder(experiment)
    coordinator = Coordinator(experiment, folder, resume=order.request.resume)
    log_to_folder(folder, "coordinator")
    untold = [tell_up] if tell_up else []

    def on_status(_: Status) -> None:
        while untold:
            untold.pop().send_bytes(json.dumps({"config": experiment.json, "folder": str(folder.path)}).encode())

    return Farewell(0, service.serve(coordinator, listener, on_status).model_dump_json())


def _work(order: Order, listener: socket.socket, options: WorkerOptions) -> Farewell:
    with listener:
        contact = Contact(url_of(listener))
    assert options.folder is not None
    log_to_folder(RunFolder(options.folder), options.name)
    return Farewell(run_worker(contact, dataclasses.replace(options, source=_unpack(order))))


def _unpack(order: Order) -> ConfigSource:
    """Only the roles unpickle the user's objects, so that the supervisor stays safe to fork."""
    sys.path[:], sys.argv[:] = order.sys_path, order.argv
    source, _ = pickle.loads(order.code)
    assert isinstance(source, ConfigSource)
    return source


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # the config may print, and each role loads it again
    try:
        if data := sys.stdin.buffer.read():
            Supervisor(pickle.loads(data), answers).run()
    except BrokenPipeError:  # the parent has gone
        pass
    except Exception:
        traceback.print_exc()
    finally:  # an ordinary exit would wait for the roles, and they for this process
        abandon(0, own_mark())


if __name__ == "__main__":
    main()
