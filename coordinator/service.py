"""Runs a coordinator as an HTTP service, until its run has ended and its workers are dismissed."""

import gc
import socket
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress

from muster.coordinator.app import create_app
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.dashboard.open_pages import OpenPages
from muster.coordinator.housekeeper import Housekeeper
from muster.core.http.server import Server
from muster.core.http.token import ensure_token
from muster.core.protocol.messages import Stop
from muster.core.protocol.status import Status
from muster.core.system.processes import on_stop_signals

_TICK_SECONDS = 0.25
_MAX_TICK_SECONDS = 1.0
_TICK_SECONDS_PER_WORKER = 0.002
"""A tick looks at every worker, so with hundreds it comes less often."""
_DISMISSAL_SECONDS = 5.0


def allow_many_connections() -> None:
    """Each worker has two, and a process may often open only 1,024 files unless it asks for more."""
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS calls the limit infinite, and may refuse that
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def serve(
    coordinator: Coordinator,
    listener: socket.socket,
    show: Callable[[Status], None],
    *,
    linger_seconds: float = 0,
) -> Status:
    """`show` is called at least once a second, first when requests are being answered.

    The service lasts at least `linger_seconds`, so that workers still dialling are dismissed too.
    """
    allow_many_connections()
    gc.freeze()  # or each full collection would walk all of torch's objects, while every worker waits
    started = time.monotonic()
    signals: list[int] = []

    with closing(coordinator), on_stop_signals(signals.append):
        housekeeper, pages = Housekeeper(coordinator, listener), OpenPages()
        app = create_app(coordinator, ensure_token(coordinator.folder.path), pages)
        with closing(server := Server(app, listener)):
            server.start()
            show(housekeeper.update())
            while not coordinator.ended.wait(_tick_seconds(coordinator.worker_count)):
                if signals:
                    coordinator.stop(Stop(signal=signals[0]))
                show(housekeeper.update())
            status = housekeeper.finish()
            deadline = time.monotonic() + _DISMISSAL_SECONDS
            pages.dismiss()
            while (now := time.monotonic()) < started + linger_seconds or (coordinator.worker_count and now < deadline):
                time.sleep(0.02)
    return status


def _tick_seconds(workers: int) -> float:
    return min(max(_TICK_SECONDS, workers * _TICK_SECONDS_PER_WORKER), _MAX_TICK_SECONDS)
