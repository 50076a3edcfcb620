"""Follows a run whose roles an engine keeps alive: shows its progress, and passes on a stop or a failure."""

import signal
import time
from typing import Protocol

from muster.core.http.client import Client
from muster.core.system.errors import MusterError, error_for
from muster.core.protocol.messages import Stop
from muster.core.protocol.status import Status, Summary
from muster.entry.launch.children import Farewell
from muster.entry.terminal.display import Display
from muster.entry.engines.job import COORDINATOR, Job
from muster.entry.launch.failures import stop_for
from muster.entry.terminal.banner import dashboard_advice, greeting

_REFRESH_SECONDS = 0.5
_REMIND_SECONDS = 15.0


class Roles(Protocol):
    """The coordinator has been started already."""

    def start_workers(self) -> None: ...

    def farewells(self, seconds: float) -> dict[str, Farewell]:
        """By name, the roles that have gone for good since the last call. Waits this long for one."""


def watch(job: Job, roles: Roles, client: Client, url: str, signals: list[int], display: Display) -> Summary:
    """`url` is where other machines find the coordinator, and `signals` fills up as they arrive."""
    stop: Stop | None = None
    has_workers, heard_at = False, time.monotonic()
    while COORDINATOR not in (farewells := roles.farewells(_REFRESH_SECONDS)):
        if signals.count(signal.SIGINT) > 1:
            raise KeyboardInterrupt
        stop = stop or (Stop(signal=signals[0]) if signals else stop_for(farewells))
        try:
            if stop:
                client.stop(stop)
            status = client.status()
        except MusterError:  # while the coordinator starts, is brought back or has just ended
            if time.monotonic() - heard_at >= _REMIND_SECONDS:
                heard_at = time.monotonic()
                display.say(f"Waiting for the coordinator at {url}.")
            continue
        if not has_workers and status.phase != "ended":  # only now is the address in the run folder this job's
            display.announce(f"{greeting(job.config, job.folder)}\n{dashboard_advice(url, job.folder)}")
            roles.start_workers()
        has_workers, heard_at = True, time.monotonic()
        display.show(status)
    exit_status, text = farewells[COORDINATOR]
    if exit_status:
        raise error_for(exit_status, f"{COORDINATOR}: {text}")
    return display.conclude(Status.model_validate_json(text))
