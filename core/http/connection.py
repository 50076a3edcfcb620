"""Answers the requests of one connection. waitress parses them and runs the app, all on the caller's thread."""

import json
import socket
import time
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, cast

from waitress.adjustments import Adjustments
from waitress.parser import HTTPRequestParser
from waitress.task import ErrorTask, WSGITask

from muster.core.http.client import CHUNK_BYTES
from muster.core.protocol.messages import MAX_BODY_BYTES

Environ = dict[str, Any]
App = Callable[[Environ, Any], Iterable[bytes]]
"""A WSGI app, such as Flask's."""

IDLE_SECONDS = 120.0
_DRAIN_SECONDS = 2.0
_BLOCK_BYTES = 2**16

_LIMITS = Adjustments(
    max_request_body_size=MAX_BODY_BYTES + 1,
    inbuf_overflow=2 * CHUNK_BYTES,  # a larger body waits on disk, as its token is not checked yet
)


class Connection:
    """It stands in for waitress's channel, which gives `adj`, `addr`, `server` and two methods to a task.

    Its methods raise OSError once the caller has gone, or has been silent for `IDLE_SECONDS`.
    """

    def __init__(self, app: App, link: socket.socket) -> None:
        link.settimeout(IDLE_SECONDS)
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        host, port = link.getsockname()[:2]
        self.adj, self.addr = _LIMITS, link.getpeername()
        self.server = SimpleNamespace(adj=_LIMITS, application=app, server_name=host, effective_port=port)
        self._link, self._unsent = link, b""

    def requests(self) -> Iterator[HTTPRequestParser]:
        data, request = b"", HTTPRequestParser(_LIMITS)
        while data := data or self._link.recv(_BLOCK_BYTES):
            data = data[request.received(data) :]
            if request.completed:
                if not request.empty:
                    yield request
                request.close()
                request = HTTPRequestParser(_LIMITS)
            elif request.expect_continue:  # as curl does before a large body
                request.expect_continue = False
                self._link.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")

    def answer(self, request: HTTPRequestParser) -> bool:
        """Returns whether the connection stays open."""
        if request.error:
            request.error = cast(Any, _Refusal(request.error))
        kind: Any = ErrorTask if request.error else WSGITask
        task = kind(self, request)
        task.service()
        self._flush()
        if request.error:
            self._drain()
        return not task.close_on_finish

    def write_soon(self, data: Any) -> None:
        """Bytes or a file. A short reply goes out with its headers, so that the caller wakes once."""
        if not isinstance(data, bytes):
            with data.file:
                while block := data.get(_BLOCK_BYTES, skip=True):
                    self.write_soon(block)
            return
        self._unsent += data
        if len(self._unsent) >= _BLOCK_BYTES:
            self._flush()

    def check_client_disconnected(self) -> bool:
        return False

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, b""
        self._link.sendall(unsent)

    def _drain(self) -> None:
        """A caller that is still sending would see a reset in place of its refusal."""
        self._link.shutdown(socket.SHUT_WR)
        self._link.settimeout(_DRAIN_SECONDS)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self._link.recv(_BLOCK_BYTES) and time.monotonic() < deadline:
            pass


class _Refusal:
    """One of waitress's own, in JSON like those of the app."""

    def __init__(self, error: Any) -> None:
        self._status = f"{error.code} {error.reason}"
        self._cause = f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB." if error.code == 413 else error.body

    def to_response(self, _: str) -> tuple[str, list[tuple[str, str]], bytes]:
        return self._status, [("Content-Type", "application/json")], json.dumps({"error": self._cause}).encode()
