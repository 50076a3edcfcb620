"""Runs a coordinator as an HTTP service, until its run has ended and its workers are dismissed."""

import gc
import socket
import time
from collections.abc import Callable
from contextlib import closing

from muster.coordinator.app import create_app
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.dashboard.open_pages import OpenPages
from muster.coordinator.housekeeper import Housekeeper
from muster.core.http.server import Server, allow_many_connections
from muster.core.http.token import ensure_token
from muster.core.protocol.messages import Stop
from muster.core.protocol.status import Status
from muster.core.system.processes import on_stop_signals

_TICK_SECONDS = 0.25
_MAX_TICK_SECONDS = 1.0
_TICK_SECONDS_PER_WORKER = 0.002
"""A tick looks at every worker, so with hundreds it comes less often."""
_DISMISSAL_SECONDS = 5.0


def serve(
    coordinator: Coordinator,
    listener: socket.socket,
    show: Callable[[Status], None],
    *,
    linger_seconds: float = 0,
) -> Status:
    """Answer requests until the run has ended, and return its last status.

    `show` is called at least once a second, first when requests are being answered.
    The service lasts at least `linger_seconds`, so that workers still dialling are dismissed too.
    """
    allow_many_connections()
    gc.freeze()  # or each full collection would walk all of torch's objects, while every worker waits
    started = time.monotonic()
    signals: list[int] = []

    with closing(coordinator), on_stop_signals(signals.append):
        housekeeper, pages = Housekeeper(coordinator, listener), OpenPages()
        app = create_app(coordinator, ensure_token(coordinator.folder.path), pages)
        with closing(Server(app, listener)) as server:
            server.start()
            show(housekeeper.update())
            while not coordinator.ended.wait(_tick_seconds(coordinator.worker_count)):
                if signals:
                    coordinator.stop(Stop(signal=signals[0]))
                show(housekeeper.update())
            status = housekeeper.finish()
            deadline = time.monotonic() + _DISMISSAL_SECONDS
            pages.dismiss()
            earliest = started + linger_seconds
            while time.monotonic() < (max(earliest, deadline) if coordinator.worker_count else earliest):
                time.sleep(0.02)
    return status


def _tick_seconds(workers: int) -> float:
    return min(max(_TICK_SECONDS, workers * _TICK_SECONDS_PER_WORKER), _MAX_TICK_SECONDS)
