"""Runs every role in this one process, taking turns, so that a debugger can follow."""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import torch

from muster.coordinator.app import watching_app
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.dashboard.audience import Audience
from muster.coordinator.housekeeper import Keeper
from muster.core.system.errors import ConfigError, explain
from muster.core.protocol.messages import Dispatch, Failure, Stop
from muster.core.system.processes import maths_threads, on_stop_signals
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.protocol.status import Status, Summary
from muster.core.http.token import ensure_token
from muster.worker.worker import Worker
from muster.entry.terminal.display import Display
from muster.entry.terminal.banner import dashboard_advice, greeting
from muster.entry.launch.layout import local_workers
from muster.entry.launch.request import Request
from muster.entry.launch.roles import service_for

_TIDY_SECONDS = 0.25
_THREADS = 5
"""For the dashboard, `muster status` and `muster stop`. The roles call each other directly."""


def run_serial(request: Request, display: Display, services: Callable[..., Any] = service_for) -> Summary:
    if request.port or request.host != Request.host:
        raise ConfigError("Nothing can join a --serial run, so it takes no --host or --port.")
    experiment = request.experiment(display)
    if not experiment.settings.system.collectors:
        raise ConfigError("system.collectors is 0, and no collector can join a --serial run.")
    folder = request.folder(experiment)
    signals: list[int] = []
    workers: list[Worker] = []
    busy: Worker | None = None

    def cut_turn_short() -> None:
        for worker in workers:
            worker.desk.stopping = True

    def on_signal(number: int) -> None:
        if signals:  # asked twice: an env is stuck
            raise KeyboardInterrupt
        signals.append(number)
        cut_turn_short()

    def stop(message: Stop) -> Dispatch:
        dispatch = coordinator.stop(message)
        cut_turn_short()
        return dispatch

    def look() -> Status:
        status = coordinator.status()
        if busy is not None and status.phase != "ended":  # whoever else holds a task waits for this one
            status.waiting_for = f"{busy.options.name} to finish its turn ({busy.desk.describe()})"
        return status

    with ExitStack() as stack:
        coordinator = stack.enter_context(
            closing(Coordinator(experiment, folder, resume=request.resume, is_serial=True))
        )
        listener = stack.enter_context(listen(LOOPBACK, 0))
        keeper, audience = Keeper(coordinator, listener), Audience()
        app = watching_app(folder, ensure_token(folder.path), audience, look, {"stop": (Stop, stop)})
        (server := Server(app, listener, _THREADS)).start()
        stack.callback(server.close)
        workers += [
            stack.enter_context(closing(Worker(coordinator, options, services(options))))
            for options in local_workers(experiment.json, folder, request.source)
        ]
        stack.enter_context(on_stop_signals(on_signal))
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(maths_threads())
        display.announce(greeting(experiment.json, folder))
        display.announce(dashboard_advice(server.url, folder))

        tidy_at = 0.0
        while not coordinator.ended.is_set():
            for busy in workers:
                busy.desk.stopwatch.lap("waiting")  # for the others' turns
                try:
                    busy.turn(wait_seconds=0)
                except (Exception, SystemExit) as error:  # mostly the worker has told the coordinator already
                    coordinator.stop(Stop(failure=Failure(cause=explain(error))))
                if signals:
                    coordinator.stop(Stop(signal=signals[0]))
                if coordinator.ended.is_set():
                    break
            if time.monotonic() >= tidy_at:
                display.show(keeper.tidy())
                tidy_at = time.monotonic() + _TIDY_SECONDS
        status = keeper.finish()
        audience.dismiss()
        return display.conclude(status)
