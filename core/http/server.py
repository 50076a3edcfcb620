"""Serves a WSGI app on a socket, and builds the Flask app that asks for the token."""

import hmac
import selectors
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from flask import Flask, Response, abort, jsonify, request
from werkzeug.exceptions import HTTPException

from muster.core.config.settings import MAX_COLLECTORS
from muster.core.http.connection import HEALTH_PATH, App, Connection, Environ
from muster.core.system.errors import ConfigError

LOOPBACK = "127.0.0.1"

MAX_CONNECTIONS = 2 * MAX_COLLECTORS + 256
"""A worker has two connections. Those over the limit are closed, and their callers try again."""
MAX_STRANGERS = 256
"""The limit on connections that have shown no secret yet. The oldest is closed to make room for a new one."""
_SPARE_FILES = 128
"""Descriptors that connections never take, so that the process can still open its own files."""
_CLOSING_SECONDS = 2.0


def has_secret(environ: Environ, secret: str | None) -> bool:
    scheme, _, given = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    if secret is None or scheme.lower() != "bearer":
        return False
    return hmac.compare_digest(given.strip(" ").encode(), secret.encode())


def guarded_app(name: str, token: Callable[[], str | None], secret: str = "token") -> Flask:
    """Make an app in which only `/healthz` answers without the token, and every error is JSON."""
    app = Flask(name, static_folder=None)

    @app.before_request
    def check_token() -> None:
        if not has_secret(request.environ, token()) and request.path != HEALTH_PATH:
            abort(401, f"The {secret} is missing or wrong. Send it as `Authorization: Bearer {secret.upper()}`.")

    @app.errorhandler(HTTPException)
    def as_json(error: HTTPException) -> tuple[Response, int]:
        return jsonify(error=error.description), error.code or 500

    @app.get(HEALTH_PATH)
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


def allow_many_connections() -> None:
    """Raise this process's limit on open files, which is often 1,024, as far as it may. Call it before `Server`."""
    if sys.platform != "win32":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError):  # macOS calls the limit infinite, and may refuse that
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _open_file_limit() -> int:
    if sys.platform != "win32":
        import resource

        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        if limit != resource.RLIM_INFINITY:
            return limit
    return sys.maxsize


class Server:
    """An HTTP server that runs from `start` to `close`, with a thread for each connection.

    Most requests are polls that wait, and each of those needs a thread anyway. A request that never changes threads
    takes about half the CPU time that it does in waitress or cheroot, which hand it to a pool.
    """

    def __init__(self, app: App, listener: socket.socket) -> None:
        self.url = url_of(listener)
        self._app, self._listener = app, listener
        files = _open_file_limit()
        self._max_connections = min(MAX_CONNECTIONS, max(files - _SPARE_FILES, files // 2))
        self._max_strangers = min(MAX_STRANGERS, files // 8)
        self._lock = threading.Lock()
        self._links: set[socket.socket] = set()
        self._answering: set[socket.socket] = set()
        self._strangers: dict[socket.socket, None] = {}
        """The links that may be closed to make room, oldest first."""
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
        while self._answering and time.monotonic() < deadline:
            time.sleep(0.005)
        with self._lock:
            for link in list(self._links):
                self._hang_up(link)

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
        with self._lock:
            self._links.add(link)
            self._strangers[link] = None
            while self._strangers and self._is_crowded():
                self._hang_up(next(iter(self._strangers)))  # the new link itself, if all others have shown a secret
        try:
            threading.Thread(target=self._serve, args=[link], name="http connection", daemon=True).start()
        except RuntimeError:
            self._release(link)
            raise

    def _is_crowded(self) -> bool:
        return len(self._strangers) > self._max_strangers or len(self._links) > self._max_connections

    def _serve(self, link: socket.socket) -> None:
        """Run one connection. Only a stranger's requests take the lock, on which thousands of threads would queue."""

        def on_request() -> None:
            if link in self._strangers:
                with self._lock:
                    self._strangers.pop(link, None)
            self._answering.add(link)
            if self._closing or link not in self._links:
                raise ConnectionAbortedError

        def on_reply(is_stranger: bool) -> None:
            self._answering.discard(link)
            if is_stranger:
                with self._lock:
                    if link in self._links:
                        self._strangers[link] = None

        try:
            with suppress(OSError):
                Connection(self._app, link, on_request, on_reply)
        finally:
            self._release(link)

    def _hang_up(self, link: socket.socket) -> None:
        """Forget a link and wake its thread, which closes it. The caller holds the lock."""
        self._links.discard(link)
        self._answering.discard(link)
        self._strangers.pop(link, None)
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)

    def _release(self, link: socket.socket) -> None:
        with self._lock:
            self._hang_up(link)
        link.close()
