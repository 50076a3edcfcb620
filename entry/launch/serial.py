"""Runs every role in this one process, taking turns, so that a debugger can follow."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch

from muster.collector.envs import generators
from muster.coordinator.app import watching_app
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.dashboard.open_pages import OpenPages
from muster.coordinator.housekeeper import Housekeeper
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.http.token import ensure_token
from muster.core.protocol.messages import Dispatch, Failure, Stop
from muster.core.protocol.status import Status
from muster.core.system.errors import ConfigError, explain, is_machine_fault
from muster.core.system.processes import maths_threads
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.layout import local_workers
from muster.entry.launch.request import Request
from muster.entry.launch.roles import report_tapes_to, service_for
from muster.entry.launch.run import Roles
from muster.entry.terminal.banner import banner
from muster.entry.terminal.display import Display
from muster.worker.worker import Worker

_LONGEST_ROUND_SECONDS = 0.25


class SerialRoles(Roles):
    """The roles of a serial run. They work only during calls of `exit_reports`."""

    def __init__(self, request: Request, display: Display, services: Callable[..., Any] = service_for) -> None:
        if request.port or request.host != Request.host:
            raise ConfigError("Nothing can join a --serial run, so it takes no --host or --port.")
        request, config = request.pin(display)
        experiment, code = request.parse(config), request.source.own_code
        if not experiment.settings.system.collectors and not experiment.policy.pacing.updates:
            raise ConfigError("system.collectors is 0, and no collector can join a --serial run.")
        experiment, folder = request.locate(experiment)
        self.folder, self.coordinator, layout = folder, self, experiment.layout
        self._busy: Worker | None = None
        self._globals = generators.get_states(generators.imported()), maths_threads()
        with ExitStack() as stack:
            stack.enter_context(code.imported())
            self._real = Coordinator(experiment, folder, code, resume=request.resume, is_serial=True)
            stack.callback(self._real.close)
            self.metrics_offset = folder.progress()
            listener = stack.enter_context(listen(LOOPBACK, 0))
            self._housekeeper, self._pages = Housekeeper(self._real, listener), OpenPages()
            self._workers = [
                stack.enter_context(closing(Worker(self._real, options, services(options))))
                for options in local_workers(layout, folder, request.source)
            ]
            app = watching_app(folder, ensure_token(folder.path), self._pages, self.status, {"stop": (Stop, self.stop)})
            server = Server(app, listener)
            server.start()
            stack.callback(server.close)
            display.announce(banner(layout, folder, server.url))
            display.show(self._housekeeper.update())
            self._open = stack.pop_all()

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        self._deadline = time.monotonic() + min(seconds, _LONGEST_ROUND_SECONDS)
        with self._own_globals():
            while time.monotonic() < self._deadline and not self._real.ended.is_set():
                self._take_turn(self._workers[0])
                self._workers.append(self._workers.pop(0))
        if not self._real.ended.is_set():
            self._housekeeper.update()
            return {}
        status = self._housekeeper.finish()
        self._pages.dismiss()
        return {COORDINATOR: ExitReport(0, status.model_dump_json())}

    def close(self) -> None:
        self._open.close()

    def on_signal(self) -> None:
        self._deadline = 0
        if self._busy is not None:
            self._busy.signals.stopping = True

    def stop(self, message: Stop) -> Dispatch:
        dispatch = self._real.stop(message)
        for worker in list(self._workers):
            worker.signals.stopping = True
        return dispatch

    def status(self) -> Status:
        status = self._real.status()
        if (busy := self._busy) is not None and status.phase != "ended":  # whoever else holds a task waits for this one
            status.waiting_for = f"{busy.options.name} to finish its turn ({busy.signals.describe()})"
        return status

    def _take_turn(self, worker: Worker) -> None:
        self._busy = worker
        report_tapes_to(worker.signals)
        worker.signals.stopwatch.lap("waiting")  # for the others' turns
        try:
            worker.turn(wait_seconds=0)
        except (Exception, SystemExit) as error:  # mostly the worker has told the coordinator already
            self._real.stop(Stop(failure=Failure(cause=explain(error), is_machine_fault=is_machine_fault(error))))

    @contextmanager
    def _own_globals(self) -> Iterator[None]:
        """Swap in the roles' random generators and thread count, and give the caller's back afterwards."""

        def swap() -> None:
            states, threads = self._globals
            self._globals = generators.get_states(states), torch.get_num_threads()
            generators.set_states(states)
            torch.set_num_threads(threads)

        swap()
        try:
            yield
        finally:
            swap()
