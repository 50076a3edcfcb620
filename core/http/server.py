"""Serves a Flask app, behind the token."""

import hmac
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException

from muster.core.config.settings import MAX_COLLECTORS
from muster.core.http.connection import App, Connection, Environ
from muster.core.system.errors import ConfigError

LOOPBACK = "127.0.0.1"

MAX_CONNECTIONS = 2 * MAX_COLLECTORS + 256
"""A worker has two. Further ones are closed, and their callers try again."""
_CLOSING_SECONDS = 2.0


def has_secret(environ: Environ, secret: str | None) -> bool:
    given = environ.get("HTTP_AUTHORIZATION", "")
    return secret is not None and hmac.compare_digest(given.encode(), f"Bearer {secret}".encode())


def guarded_app(name: str, token: Callable[[], str | None], secret: str = "token") -> Flask:
    """An app in which only `/healthz` answers without the token, and every error is JSON."""
    app = Flask(name, static_folder=None)

    @app.before_request
    def check_token() -> None:
        if not has_secret(request.environ, token()) and request.path != "/healthz":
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
    """Runs from `start` to `close`, with a thread for each connection.

    Most requests are polls that wait, and each of those needs a thread anyway. A request that never changes threads
    costs far less than one that waitress's loop hands to its pool, and idle connections cost nothing.
    """

    def __init__(self, app: App, listener: socket.socket) -> None:
        self.url = url_of(listener)
        self._app, self._listener = app, listener
        self._is_answering: dict[socket.socket, bool] = {}
        self._closing = False
        self._wake, self._woken = socket.socketpair()
        self._thread = threading.Thread(target=self._accept, name="http", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        """Let the requests in hand finish, then stop."""
        self._closing = True
        self._wake.close()
        self._thread.join()
        deadline = time.monotonic() + _CLOSING_SECONDS
        while any(self._is_answering.copy().values()) and time.monotonic() < deadline:
            time.sleep(0.005)
        for link in self._is_answering.copy():
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        self._listener.setblocking(False)
        with self._listener, self._woken, selectors.DefaultSelector() as selector:
            for each in (self._listener, self._woken):
                selector.register(each, selectors.EVENT_READ)
            while selector.select() and not self._closing:
                try:
                    self._admit(self._listener.accept()[0])
                except (OSError, RuntimeError):  # no descriptor or no thread is to be had just now
                    time.sleep(0.05)

    def _admit(self, link: socket.socket) -> None:
        if len(self._is_answering) >= MAX_CONNECTIONS:
            link.close()
        else:
            threading.Thread(target=self._serve, args=[link], name="http connection", daemon=True).start()

    def _serve(self, link: socket.socket) -> None:
        self._is_answering[link] = False
        try:
            with link, suppress(OSError):
                for each in (connection := Connection(self._app, link)).requests():
                    self._is_answering[link] = True
                    if self._closing or not connection.answer(each):
                        return
                    self._is_answering[link] = False
        finally:
            del self._is_answering[link]
