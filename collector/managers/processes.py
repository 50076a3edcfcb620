"""The env manager that gives each env a process, so that it can be slow, hang or die on its own."""

import functools
import math
import os
import pickle
import queue
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from muster.collector.envs.gym_adapter import Crash
from muster.collector.managers import wire
from muster.collector.managers.manager import Manager, Reply
from muster.core.config.controls import Controls
from muster.core.config.own_code import OwnCode
from muster.core.system.errors import ConfigError
from muster.core.system.logs import log_ending
from muster.core.system.pickle_for_child import pickle_for_child
from muster.core.system.processes import Spawned, describe_exit
from muster.worker.env_factory import EnvFactory
from muster.worker.service import CallCounter
from muster.worker.slot import Slot

_START_SECONDS = 60.0
"""How much longer an env's start may take than a step."""
_CLOSE_SECONDS = 3.0
_WATCH_SECONDS = 0.1


@dataclass
class _Child:
    env: int
    process: Spawned
    log: Path
    call: str | None = None
    """The name of the call that the child has yet to answer."""
    deadline: float = math.inf


class ProcessManager(Manager):
    def __init__(self, factory: EnvFactory, logs: Path, counter: CallCounter) -> None:
        self._packed_factory = _pack(factory)
        self._code = factory.source.own_code if factory.source else OwnCode()
        self._timeout = factory.settings.step_timeout_seconds or math.inf
        self._logs, self._counter = logs, counter
        self._children: dict[int, _Child] = {}
        self._replies: queue.SimpleQueue[tuple[_Child, bytes]] = queue.SimpleQueue()
        self._watched_at = 0.0

    def start(self, env: int, slot: Slot, build_seed: int) -> None:
        log = self._logs / f"env-{slot.index}.log"
        process = Spawned("muster.collector.managers.env_process", log, os.getpid())
        child = self._children[env] = _Child(env, process, log)
        threading.Thread(target=self._listen, args=(child,), name=f"env {slot.index}", daemon=True).start()
        self._call(child, "start", (sys.path, self._code, self._packed_factory, slot, build_seed))
        child.deadline += _START_SECONDS

    def reset(self, env: int, seed: int | None, controls: Controls) -> None:
        self._call(self._children[env], "reset", (seed, controls))

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        for env, action in zip(envs, actions, strict=True):
            self._call(self._children[env], "step", action)

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        replies: list[tuple[int, Reply]] = []
        with suppress(queue.Empty):
            while True:
                child, data = self._replies.get(block=not replies, timeout=min(seconds, _WATCH_SECONDS))
                if child.call is not None:
                    child.call = None
                    replies.append((child.env, wire.decode(data)))
        if (now := time.monotonic()) - self._watched_at >= _WATCH_SECONDS:
            self._watched_at = now
            for child in self._children.values():
                if child.call is not None and (cause := self._diagnose(child, now)):
                    child.call = None
                    replies.append((child.env, Crash(cause)))
        return replies

    def stop(self, env: int) -> None:
        child = self._children.pop(env)
        child.call = None
        child.process.end()
        _hang_up(child)

    def close(self) -> None:
        """Give the envs a moment to close in their own way, then end whatever is left."""
        deadline = time.monotonic() + _CLOSE_SECONDS
        for child in self._children.values():
            _hang_up(child)
        for env, child in list(self._children.items()):
            with suppress(subprocess.TimeoutExpired):
                child.process.wait(max(0, deadline - time.monotonic()))
            self.stop(env)

    def _call(self, child: _Child, name: str, argument: Any) -> None:
        assert child.process.stdin is not None
        child.call, child.deadline = name, time.monotonic() + self._timeout
        self._counter.steps += name == "step"
        self._counter.resets += name != "step"
        with suppress(OSError):  # it has died, which `receive` reports
            wire.send(child.process.stdin, pickle.dumps((name, argument)))

    def _listen(self, child: _Child) -> None:
        assert child.process.stdout is not None
        with child.process.stdout as pipe:
            while (data := wire.receive(pipe)) is not None:
                self._replies.put((child, data))

    def _diagnose(self, child: _Child, now: float) -> str | None:
        if (code := child.process.poll()) is not None:
            return f"its process {describe_exit(code)}.{log_ending(child.log)}"
        if now > child.deadline:
            limit = f"{self._timeout:g} s" + (f", and {_START_SECONDS:g} s more" if child.call == "start" else "")
            return f"it hung: no answer to {child.call} within env.step_timeout_seconds ({limit})."
        return None


def _hang_up(child: _Child) -> None:
    assert child.process.stdin is not None
    with suppress(OSError):
        child.process.stdin.close()


def _pack(factory: EnvFactory) -> bytes:
    """Pickle a function that returns the factory. If the factory won't pickle, that function runs its config file."""
    alone = replace(factory, source=None)  # the rest of the config may hold a network, which would import torch
    try:
        return pickle_for_child(lambda: alone)
    except Exception as error:
        if factory.source is None or factory.source.path is None:
            raise ConfigError(
                f"env.factory cannot be sent to an env's process: {error}. Create such objects inside the "
                "factory, or put the factory in a module or a config file."
            ) from None
        names = ("camera", "info_log", "groups", "gives_state", "gives_returns")
        options = {name: getattr(factory, name) for name in names}
        return pickle.dumps(functools.partial(EnvFactory.reload, factory.source, factory.settings_json, **options))
