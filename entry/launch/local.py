"""Runs a whole cluster on this machine through a supervisor process, and watches it from the caller's."""

import json
import os
import pickle
import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.core.http.client import Client
from muster.core.config.code import Json, strip_code
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError, MusterError, error_for
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Stop
from muster.core.system.pickle_for_child import parcel
from muster.core.system.processes import Spawned, describe_exit, on_stop_signals
from muster.core.config.section import validate
from muster.core.config.settings import Settings
from muster.core.protocol.status import Status, Summary
from muster.entry.terminal.display import Display
from muster.entry.terminal.banner import dashboard_advice, greeting, join_advice
from muster.entry.launch.request import Request

_REFRESH_SECONDS = 0.5
_SILENCE_SECONDS = 15.0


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


def launch(request: Request, display: Display, *, serial: bool = False) -> Summary:
    if serial:
        from muster.entry.launch.serial import run_serial

        return run_serial(request, display)
    with _supervisor() as supervisor:  # it alone imports torch, so the policy's settings are checked there
        given = request.load(display)
        validate(Settings, given)
        code = _pack(request.source, given)
        place = replace(request, source=ConfigSource())
        answers = _give_order(supervisor, Order(strip_code(given), code, sys.path, sys.argv, place, os.getpid()))
        if "url" in (answer := answers.get()):
            config, folder = answer["config"], RunFolder(Path(answer["folder"]))
            display.announce(greeting(config, folder))
            display.announce(dashboard_advice(answer["url_from_outside"], folder))
            if request.port or request.host != Request.host or not config["system"]["collectors"]:
                display.announce(join_advice(request, config, folder, answer["url_from_outside"]))
            answer = _watch(Client(answer["url"], folder.path), answers, display)
    if answer["exit_status"]:
        raise error_for(answer["exit_status"], answer["text"])
    return display.conclude(Status.model_validate_json(answer["text"]))


@contextmanager
def _supervisor() -> Iterator[Spawned]:
    process = Spawned("muster.entry.launch.supervisor")
    try:
        yield process
    finally:
        process.end()


def _pack(source: ConfigSource, config: Json) -> bytes:
    """A file is run again by each role, so its env travels only if the caller's script defines it. A dict travels."""
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})  # without that import, nothing was registered
    entry = getattr(registry.get(name := config["env"].get("id")), "entry_point", None)
    module = entry.partition(":")[0] if isinstance(entry, str) else getattr(entry, "__module__", None)
    try:
        return parcel((source, name if module == "__main__" else None))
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


def _watch(client: Client, answers: "queue.SimpleQueue[dict[str, Any]]", display: Display) -> dict[str, Any]:
    """Show progress until the supervisor's last answer. A first Ctrl-C stops the run, and a second kills it."""
    signals: list[int] = []

    def on_signal(number: int) -> None:
        if signals:
            raise KeyboardInterrupt
        signals.append(number)

    heard_at = time.monotonic()
    with on_stop_signals(on_signal):
        while True:
            with suppress(queue.Empty):
                return answers.get(timeout=_REFRESH_SECONDS)
            try:
                if signals:
                    client.stop(Stop(signal=signals[0]))
                display.show(client.status())
                heard_at = time.monotonic()
            except MusterError:  # briefly, while the coordinator is brought back or has just ended
                if (silence := time.monotonic() - heard_at) >= _SILENCE_SECONDS:
                    display.say(f"Waiting for the coordinator, silent for {silence:.0f} s. Ctrl-C twice kills the run.")
