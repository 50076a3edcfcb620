"""Runs a whole cluster on this machine through a supervisor process."""

import json
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.core.config.bundle import Bundle
from muster.core.config.code import Json, strip_code
from muster.core.config.layout import Layout
from muster.core.config.own_code import OwnCode
from muster.core.config.section import validate
from muster.core.config.settings import Settings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.system.errors import ConfigError
from muster.core.system.pickle_for_child import pickle_for_child
from muster.core.system.processes import Spawned, describe_exit
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.request import Request
from muster.entry.launch.run import Roles, Run
from muster.entry.launch.sharing import Offer, offer_of
from muster.entry.terminal.banner import banner, join_advice
from muster.entry.terminal.display import Display


@dataclass(frozen=True)
class Launch:
    """All that the supervisor needs to start one run."""

    config: Json
    source: bytes
    """The config's source, and its env's registration, pickled."""
    code: OwnCode
    """The user's code, from which the pickle's modules are imported."""
    offer: Bundle | None
    sys_path: list[str]
    argv: list[str]
    """The caller's `sys.argv`: a config file that reads it has to see the same in every role."""
    request: Request
    """The request without its config source, which is in `source`."""
    parent_pid: int
    lease_seconds: float


class Supervisor(Spawned):
    """The parent's handle on a supervisor process. A sweep reuses one, so that torch is imported only once."""

    def __init__(self) -> None:
        super().__init__("muster.entry.launch.supervisor")
        self.answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._launches: queue.SimpleQueue[Launch | None] = queue.SimpleQueue()
        for work in (self._write, self._read):
            threading.Thread(target=work, name="supervisor", daemon=True).start()

    def submit(self, launch: Launch) -> None:
        self._launches.put(launch)

    def end(self) -> None:
        self._launches.put(None)
        super().end()

    def _write(self) -> None:
        assert self.stdin is not None
        with suppress(OSError), self.stdin as pipe:
            for launch in iter(self._launches.get, None):
                pipe.write(pickle.dumps(launch))
                pipe.flush()

    def _read(self) -> None:
        assert self.stdout is not None
        with self.stdout as pipe:
            for line in pipe:
                self.answers.put(json.loads(line))
        death = ExitReport(1, f"The supervisor {describe_exit(self.wait())}.", is_machine_fault=True)
        self.answers.put(death._asdict())


def start_run(request: Request, display: Display, *, serial: bool = False) -> Run:
    if serial:
        from muster.entry.launch.serial import SerialRoles

        return Run(SerialRoles(request, display), display)
    supervisor = Supervisor()
    try:
        return Run(LocalRoles(supervisor, request, display, on_close=supervisor.end), display)
    except BaseException:
        supervisor.end()
        raise


class LocalRoles(Roles):
    def __init__(
        self, supervisor: Supervisor, request: Request, display: Display, on_close: Callable[[], None]
    ) -> None:
        request, given = request.pin(display)
        settings = validate(Settings, given)
        takes_workers = bool(request.port) or request.host != Request.host or settings.system.collectors == 0
        offer = offer_of(request.source, given) if takes_workers else Offer()
        code = _pack(request.source, settings), request.source.own_code, offer.bundle
        lease = settings.system.heartbeat_timeout_seconds
        place = replace(request, source=ConfigSource())
        self._answers, self._on_close = supervisor.answers, on_close
        supervisor.submit(Launch(strip_code(given), *code, sys.path, sys.argv, place, os.getpid(), lease))
        opened = self._answers.get()
        if "url" not in opened:
            raise ExitReport(**opened).error()
        self.folder, self.metrics_offset = RunFolder(Path(opened["folder"])), opened["metrics_offset"]
        self.coordinator = Client(opened["url"], self.folder.path)
        layout, url = Layout(**opened["layout"]), opened["url_from_outside"]
        display.announce(banner(layout, self.folder, url))
        if takes_workers:
            display.announce(join_advice(offer.commands(url, layout), offer.notices, self.folder, url))

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        """Report only the coordinator's exit, as the supervisor deals with the workers."""
        with suppress(queue.Empty):
            return {COORDINATOR: ExitReport(**self._answers.get(timeout=seconds))}
        return {}

    def close(self) -> None:
        self._on_close()


def _pack(source: ConfigSource, settings: Settings) -> bytes:
    """Pickle the config's source for the roles, with the env's registration if the caller's script made that."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})  # without that import, nothing was registered
    entry = getattr(registry.get(settings.env.id), "entry_point", None)
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", None)
    try:
        return pickle_for_child((source, settings.env.id if module == "__main__" else None))
    except Exception as error:
        raise ConfigError(
            f"The config cannot be sent to the workers: {error}. Create such objects inside the env's factory, "
            "or put the config in a file and pass its path."
        ) from None
