"""Runs a whole cluster on this machine through a supervisor process."""

import json
import os
import pickle
import queue
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.core.config.code import Json, strip_code
from muster.core.config.section import validate
from muster.core.config.settings import Outline, Settings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.system.errors import ConfigError, error_for
from muster.core.system.pickle_for_child import pickle_for_child
from muster.core.system.processes import Spawned, describe_exit
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.request import Request
from muster.entry.launch.run import Roles, Run
from muster.entry.terminal.banner import banner, join_advice
from muster.entry.terminal.display import Display


@dataclass(frozen=True)
class Order:
    """What the supervisor is told."""

    config: Json
    code: bytes
    """The config's source, and its env's registration, pickled."""
    sys_path: list[str]
    argv: list[str]
    """A config file that reads it has to see the same in every role."""
    request: Request
    """Without its source, which is in `code`."""
    parent_pid: int


def start_run(request: Request, display: Display, *, serial: bool = False) -> Run:
    if serial:
        from muster.entry.launch.serial import SerialRoles

        return Run(SerialRoles(request, display), display)
    supervisor = Spawned("muster.entry.launch.supervisor")  # it alone imports torch, and checks the policy's settings
    try:
        return Run(_LocalRoles(supervisor, request, display), display)
    except BaseException:
        supervisor.end()
        raise


class _LocalRoles(Roles):
    def __init__(self, supervisor: Spawned, request: Request, display: Display) -> None:
        given = request.load(display)
        code = _pack(request.source, validate(Settings, given))
        place = replace(request, source=ConfigSource())
        self._supervisor = supervisor
        self._answers = _give_order(supervisor, Order(strip_code(given), code, sys.path, sys.argv, place, os.getpid()))
        if "url" not in (opened := self._answers.get()):
            raise error_for(opened["exit_status"], opened["text"])
        self.folder, self.metrics_offset = RunFolder(Path(opened["folder"])), opened["metrics_offset"]
        self.coordinator = Client(opened["url"], self.folder.path)
        outline, url = Outline.of(opened["config"]), opened["url_from_outside"]
        display.announce(banner(outline, self.folder, url))
        if request.port or request.host != Request.host or not outline.system.collectors:
            display.announce(join_advice(request.source.path, opened["config"], self.folder, url))

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        """The supervisor deals with the workers."""
        with suppress(queue.Empty):
            return {COORDINATOR: ExitReport(**self._answers.get(timeout=seconds))}
        return {}

    def close(self) -> None:
        self._supervisor.end()


def _pack(source: ConfigSource, settings: Settings) -> bytes:
    """A file is run again by each role, so its env travels only if the caller's script defines it. A dict travels."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})  # without that import, nothing was registered
    entry = getattr(registry.get(name := settings.env.id), "entry_point", None)
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", None)
    try:
        return pickle_for_child((source, name if module == "__main__" else None))
    except Exception as error:
        raise ConfigError(
            f"The config cannot be sent to the workers: {error}. Create such objects inside the env's factory, "
            "or put the config in a file and pass its path."
        ) from None


def _give_order(supervisor: Spawned, order: Order) -> "queue.SimpleQueue[dict[str, Any]]":
    answers: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()

    def converse() -> None:
        assert supervisor.stdin is not None and supervisor.stdout is not None
        with suppress(OSError), supervisor.stdin as pipe:
            pipe.write(pickle.dumps(order))
        with supervisor.stdout as pipe:
            for line in pipe:
                answers.put(json.loads(line))
        answers.put({"exit_status": 1, "text": f"The supervisor {describe_exit(supervisor.wait())}."})

    threading.Thread(target=converse, name="supervisor", daemon=True).start()
    return answers
