"""Serves the simulators: who is connected, which envs each has, and that each numbered request counts once.

Requests are read on the server's threads, and reach the collector's own thread as events, in order.
"""

import json
import queue
import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from werkzeug.exceptions import BadRequest, Conflict, HTTPException, TooManyRequests

from muster.collector.external.protocol import Answers, Asked, Message, Reader, containers_needed
from muster.core.config.settings import EnvSettings
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.http.connection import Environ
from muster.core.http.server import Server, allow_many_connections, guarded_app, has_secret, listen, url_of

WAIT_SECONDS = 5.0
"""The longest that a request is held."""
SILENCE_SECONDS = 30.0
_FAREWELL_SECONDS = 2.0
_ROUTE = ("POST", "/v1/step")

_to_json = json.JSONEncoder(default=lambda array: array.tolist()).encode


class Request:
    """A simulator's request, which is held until the collector has calls for its envs."""

    def __init__(self, envs: Array, answers: Answers) -> None:
        self.envs, self.answers = envs, answers
        self.calls: list[dict[str, Any]] = []
        self.answered = threading.Event()

    def reply(self, calls: list[dict[str, Any]]) -> None:
        self.calls = calls
        self.answered.set()


class Gone(NamedTuple):
    """The event of a simulator leaving or being dropped, which frees its envs."""

    envs: Array
    notice: str


@dataclass
class _Simulator:
    envs: Array
    number: int
    request: Request
    heard_at: float = field(default_factory=time.monotonic)


class Simulators:
    """The server that simulators dial. The collector takes their requests from `events`."""

    def __init__(
        self, settings: EnvSettings, address: tuple[str, int], capacity: int, key: Callable[[], str | None]
    ) -> None:
        self._settings, self._capacity = settings, capacity
        self.spaces = Spaces.of(settings.observation_space, settings.action_space, {})
        self.has_spaces = threading.Event()
        """Set once `spaces` is final. Only the first observation shows whether `info` has action masks."""
        if self.spaces.mask_in or self.spaces.action.kind != "discrete":
            self.has_spaces.set()
        self.events: queue.SimpleQueue[Request | Gone] = queue.SimpleQueue()
        self._reader = Reader(self.spaces, settings)
        self._max_containers = containers_needed(self.spaces, capacity)
        self._connected: dict[str, _Simulator] = {}
        self._lock, self._has_ended = threading.Lock(), False
        self._key, self._others = key, guarded_app(__name__, key, "key")
        self._others.register_error_handler(404, lambda _: ({"error": f"The one route is {' '.join(_ROUTE)}."}, 404))
        allow_many_connections()
        listener = listen(*address)
        self.url = url_of(listener, from_outside=True)
        self._server = Server(self._serve, listener)
        self._server.start()

    def __len__(self) -> int:
        return len(self._connected)

    def drop_silent(self) -> None:
        with self._lock:
            self._drop_silent(self._settings.step_timeout_seconds or SILENCE_SECONDS)

    def close(self, *, has_run_ended: bool) -> None:
        with self._lock:
            self._has_ended = has_run_ended
            for simulator in self._connected.values():
                simulator.request.answered.set()
        deadline = time.monotonic() + _FAREWELL_SECONDS
        while has_run_ended and self._connected and time.monotonic() < deadline:
            time.sleep(0.02)
        self._server.close()

    def _serve(self, environ: Environ, start_response: Any) -> Iterable[bytes]:
        """Serve a request as a WSGI app. Steps bypass Flask, which would add a fifth to their time."""
        if (environ["REQUEST_METHOD"], environ["PATH_INFO"]) != _ROUTE or not has_secret(environ, self._key()):
            return self._others(environ, start_response)
        try:
            message = Message.read(environ["wsgi.input"].read(), self._max_containers)
            reply, status = self._answer(message), "200 OK"
        except HTTPException as error:
            reply, status = {"error": error.description}, f"{error.code} {error.name}"
        body = _to_json(reply).encode()
        headers = [("Content-Type", "application/json"), ("Content-Length", str(len(body)))]
        start_response(status, headers)
        return [body]

    def _answer(self, message: Message) -> dict[str, Any]:
        with self._lock:
            if not message.envs:
                self._drop(message.simulator, "has left")
                return {"state": "ended"}
            if not self.has_spaces.is_set() and not self._take_spaces(message):
                return {"state": "running", "envs": [reset_call(0, {})] * len(message.envs)}
            simulator = None if self._has_ended else self._take(message)
        if simulator is not None:
            request = simulator.request
            request.answered.wait(WAIT_SECONDS)
            simulator.heard_at = time.monotonic()
        if simulator is None or self._has_ended:
            with self._lock:
                self._connected.pop(message.simulator, None)
            return {"state": "ended"}
        if not request.calls:
            return {"state": "wait"}
        return {"state": "running", "envs": request.calls}

    def _take_spaces(self, message: Message) -> bool:
        """Complete the spaces from the run's first observation. Return False if the message has none."""
        first = message.envs[0]
        if first.observation is None:
            return False
        spaces = Spaces.of(self._settings.observation_space, self._settings.action_space, first.info or {})
        reader = Reader(spaces, self._settings)
        reader.read([first.model_copy(update={"reward": 0.0, "terminated": False, "truncated": False})], ["reset"])
        self.spaces, self._reader = spaces, reader
        self.has_spaces.set()
        return True

    def _take(self, message: Message) -> _Simulator:
        """Pass a request on to the collector, unless it is a repeat, and return its simulator.

        A simulator that is unknown, or whose numbers have jumped, starts afresh: its entries are ignored.
        """
        name = message.simulator
        known = self._connected.get(name)
        if known is not None:
            known.heard_at = time.monotonic()
            if 0 < message.request < known.number:
                raise Conflict(f"request: {message.request} is an old one. The last was {known.number}.")
            if message.request in (known.number, known.number + 1):
                self._continue(known, message)
                return known
            self._drop(name, "has started again")
        envs = self._free_envs(len(message.envs))
        request = Request(envs, Answers(None, None, set(), {}))
        self._connected[name] = _Simulator(envs, message.request, request)
        self.events.put(request)
        return self._connected[name]

    def _continue(self, simulator: _Simulator, message: Message) -> None:
        envs, last = simulator.envs, simulator.request
        if len(message.envs) != len(envs):
            raise BadRequest(f"envs: there are {len(message.envs)}, and this simulator began with {len(envs)}.")
        if message.request == simulator.number:
            return
        if not last.calls:
            raise Conflict(f"request: {simulator.number} has had no orders yet. Send that one again.")
        asked = [_kind_of(call) for call in last.calls]
        simulator.request = Request(envs, self._reader.read(message.envs, asked))
        simulator.number = message.request
        self.events.put(simulator.request)

    def _free_envs(self, count: int) -> Array:
        for silence in (np.inf, 2 * WAIT_SECONDS):  # a simulator that has crashed may be back under another name
            self._drop_silent(silence)
            taken = [env for simulator in self._connected.values() for env in simulator.envs]
            free = np.setdiff1d(np.arange(self._capacity), taken)
            if len(free) >= count:
                return free[:count]
        refusal = TooManyRequests if count <= self._capacity else BadRequest
        raise refusal(
            f"envs: there are {count}, and this collector has room for {len(free)} more. "
            "Raise system.envs_per_collector to take more."
        )

    def _drop_silent(self, seconds: float) -> None:
        for name, simulator in list(self._connected.items()):
            silence = time.monotonic() - simulator.heard_at
            held_seconds = 0 if simulator.request.answered.is_set() else WAIT_SECONDS
            if silence > seconds + held_seconds:
                self._drop(name, f"has been silent for {silence:.0f} s (env.step_timeout_seconds)")

    def _drop(self, name: str, why: str) -> None:
        simulator = self._connected.pop(name, None)
        if simulator is not None:
            self.events.put(Gone(simulator.envs, f"The simulator {name} {why}. Its episodes in progress are cut."))


def _kind_of(call: dict[str, Any]) -> Asked:
    if "action" in call:
        return "action"
    return "reset" if "reset" in call else None


def reset_call(
    seed: int, controls: dict[str, Any], *, is_evaluation: bool = False, may_fail: bool = False
) -> dict[str, Any]:
    extra = {"may_fail": True} if may_fail else {}
    return {"reset": {"seed": seed, "evaluation": is_evaluation, "controls": controls} | extra}
