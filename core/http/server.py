"""Serves a Flask app on waitress, behind the token."""

import hmac
import logging
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

import waitress.server
from flask import Flask, Response, abort, jsonify, request
from waitress import wasyncore
from werkzeug.exceptions import HTTPException

from muster.core.http.client import CHUNK_BYTES
from muster.core.protocol.messages import MAX_BODY_BYTES
from muster.core.system.errors import ConfigError

LOOPBACK = "127.0.0.1"

_MAX_CONNECTIONS = 500 if sys.platform == "win32" else 20_000
"""Windows waits on at most 512 sockets at once. Further callers are kept waiting."""


def guarded_app(name: str, token: Callable[[], str | None], secret: str = "token") -> Flask:
    """An app in which only `/healthz` answers without the token, and every error is JSON."""
    app = Flask(name, static_folder=None)

    @app.before_request
    def check_token() -> None:
        given, expected = request.headers.get("Authorization", ""), token()
        is_right = expected is not None and hmac.compare_digest(given.encode(), f"Bearer {expected}".encode())
        if request.path != "/healthz" and not is_right:
            abort(401, f"The {secret} is missing or wrong. Send it as `Authorization: Bearer {secret.upper()}`.")

    @app.errorhandler(HTTPException)
    def as_json(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    @app.get("/healthz")
    def healthz() -> Response:
        return jsonify(ok=True)

    return app


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another address or port.") from None


def url_of(listener: socket.socket, *, from_outside: bool = False) -> str:
    host, port = listener.getsockname()[:2]
    if host in ("0.0.0.0", "::"):
        everywhere = LOOPBACK if host == "0.0.0.0" else "::1"
        host = socket.gethostname() if from_outside else everywhere
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server:
    """Runs in a thread, from `start` to `close`."""

    def __init__(self, app: Flask, listener: socket.socket, threads: int) -> None:
        logging.getLogger("waitress").setLevel(logging.ERROR)  # it warns of each queued or cancelled request
        self.url = url_of(listener)
        self._threads = threads
        self._channels: dict[int, Any] = {}
        self._closing = False
        self._server: Any = waitress.server.create_server(
            app,
            map=self._channels,
            sockets=[listener],
            threads=threads,
            connection_limit=_MAX_CONNECTIONS,
            max_request_body_size=MAX_BODY_BYTES + 1,
            inbuf_overflow=2 * CHUNK_BYTES,  # a larger body waits on disk, as its token is not checked yet
            recv_bytes=2**18,
        )
        self._thread = threading.Thread(target=self._serve, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def ensure_threads(self, count: int) -> None:
        """Each parked poll holds a thread, so their number has to follow the number of workers."""
        if count > self._threads:
            self._threads = count
            self._server.task_dispatcher.set_thread_count(count)

    def close(self) -> None:
        """Let the requests in hand finish, then stop. waitress's own `close` leaves its threads running."""
        self._server.task_dispatcher.shutdown(timeout=2)
        self._closing = True
        self._server.pull_trigger()
        self._thread.join()
        wasyncore.close_all(self._channels)

    def _serve(self) -> None:
        while not self._closing:
            wasyncore.loop(timeout=1, map=self._channels, use_poll=True, count=1)
