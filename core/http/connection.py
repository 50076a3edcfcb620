"""Passes the requests of one connection to a WSGI app. The standard library parses them, on the connection's thread."""

import io
import json
import socket
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import unquote, urlsplit

from werkzeug.exceptions import BadRequest, HTTPException, RequestEntityTooLarge, RequestHeaderFieldsTooLarge
from werkzeug.wsgi import FileWrapper

from muster.core.protocol.messages import MAX_BODY_BYTES

Environ = dict[str, Any]
App = Callable[[Environ, Any], Iterable[bytes]]
"""A WSGI app, such as Flask's."""

HEALTH_PATH = "/healthz"
"""The only route that may answer 200 without a token or a key."""
IDLE_SECONDS = 120.0
MAX_HEAD_BYTES = 2**16
_DRAIN_SECONDS = 2.0
_BLOCK_BYTES = 2**16


class Connection(BaseHTTPRequestHandler):
    """Creating one answers the socket's requests until either side closes it. It raises OSError if the caller has gone.

    A connection is a stranger's until it has had a 200 that needs a secret. A stranger gets one reply, and no more.
    """

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 2**14  # a short reply goes out with its headers, so that the caller wakes once

    def __init__(self, app: App, link: socket.socket, on_request: Callable[[], None], on_reply: Callable[[bool], None]):
        """Serve `link`. `on_request` is called after the headers, and `on_reply` with whether it is a stranger's."""
        self._app, self._on_request, self._on_reply = app, on_request, on_reply
        self._is_stranger = True
        self._address = link.getsockname()
        link.settimeout(IDLE_SECONDS)
        super().__init__(link, link.getpeername(), server=None)  # type: ignore[arg-type]

    def setup(self) -> None:
        super().setup()
        self._reader = _Reader(self.rfile)
        self.rfile = self._reader  # type: ignore[assignment]

    def handle(self) -> None:
        self.close_connection = False
        try:
            while not self.close_connection:
                self._reader.start_head()
                self.handle_one_request()
                self._on_reply(self._is_stranger)
        except HTTPException as error:
            self.send_error(error.code or 400, error.description)
            self._on_reply(self._is_stranger)
        self._drain()

    def handle_expect_100(self) -> bool:
        return True  # `_Body` asks for the body, if the app wants it

    def send_error(self, code: int, message: str | None = None, explain: str | None = None) -> None:
        """Refuse the request in JSON, as the apps do, and end the connection."""
        self.close_connection, self.request_version = True, self.protocol_version
        body = json.dumps({"error": message or HTTPStatus(code).phrase}).encode()
        self._send_head(code, [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
        self.wfile.write(body)
        self.wfile.flush()

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing: a URL may hold a key."""

    def _answer(self) -> None:
        self._on_request()
        environ = self._environ()
        body = environ["wsgi.input"] = _Body(environ, self._reader, self.wfile)
        needs_secret = environ["PATH_INFO"] != HEALTH_PATH

        def start_response(status: str, headers: list[tuple[str, str]]) -> None:
            code = int(status[:3])
            if code == HTTPStatus.OK and needs_secret:
                self._is_stranger = False
            if self._is_stranger:
                self._on_reply(True)  # already, as it may never read its reply
            has_known_end = code == HTTPStatus.NOT_MODIFIED or "Content-Length" in dict(headers)
            if self._is_stranger or body.is_unread or not has_known_end or self.request_version != "HTTP/1.1":
                self.close_connection = True
            self._send_head(code, headers)

        blocks = self._app(environ, start_response)
        try:
            self.wfile.writelines(blocks)
        finally:
            if hasattr(blocks, "close"):
                blocks.close()

    do_GET = do_HEAD = do_POST = do_PUT = _answer

    def _environ(self) -> Environ:
        try:
            url = urlsplit(self.path)
        except ValueError:
            raise BadRequest("The request's URL is malformed.") from None
        if self.headers.defects:
            raise BadRequest("One of the request's headers is malformed.")
        environ = {
            "REQUEST_METHOD": self.command,
            "SCRIPT_NAME": "",
            "PATH_INFO": "/" + unquote(url.path, "latin-1").lstrip("/"),
            "QUERY_STRING": url.query,
            "REMOTE_ADDR": self.client_address[0],
            "SERVER_NAME": self._address[0],
            "SERVER_PORT": str(self._address[1]),
            "SERVER_PROTOCOL": self.request_version,
            "wsgi.url_scheme": "http",
            "wsgi.errors": sys.stderr,
            "wsgi.input_terminated": True,
            "wsgi.file_wrapper": lambda file, _: FileWrapper(file, _BLOCK_BYTES),
        }
        for header, value in self.headers.items():
            if "_" not in header:  # it would pass for the header with a hyphen
                name = header.upper().replace("-", "_")
                name = name if name in ("CONTENT_LENGTH", "CONTENT_TYPE") else f"HTTP_{name}"
                environ[name] = f"{environ[name]}, {value.strip()}" if name in environ else value.strip()
        return environ

    def _send_head(self, code: int, headers: list[tuple[str, str]]) -> None:
        self.send_response_only(code)
        for name, value in headers:
            self.send_header(name, value)
        if self.close_connection:
            self.send_header("Connection", "close")
        self.end_headers()

    def _drain(self) -> None:
        """Discard what the caller is still sending, as it would otherwise see a reset in place of its reply."""
        self.connection.shutdown(socket.SHUT_WR)
        self.connection.settimeout(_DRAIN_SECONDS)
        deadline = time.monotonic() + _DRAIN_SECONDS
        while self.connection.recv(_BLOCK_BYTES) and time.monotonic() < deadline:
            pass


class _Reader:
    """Reads a connection's bytes, and refuses oversized or cut headers, which `http.server` would accept."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file
        self._room = MAX_HEAD_BYTES

    def start_head(self) -> None:
        self._room = MAX_HEAD_BYTES

    def readline(self, limit: int = -1) -> bytes:
        is_first = self._room == MAX_HEAD_BYTES
        line = self._file.readline(self._room)
        self._room -= len(line)
        if line.endswith(b"\n"):
            return self.readline() if is_first and line.isspace() else line  # some clients end a body with a newline
        if self._room:
            raise ConnectionError("The caller has gone.")
        raise RequestHeaderFieldsTooLarge(f"The headers are over the limit of {MAX_HEAD_BYTES >> 10} KiB.")

    def read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise ConnectionError("The caller has gone.")
        return data

    def close(self) -> None:
        self._file.close()


class _Body:
    """A request's body. None of it is received until the app reads, which it does after it has checked the token."""

    def __init__(self, environ: Environ, reader: _Reader, writer: io.BufferedIOBase) -> None:
        self._reader, self._writer = reader, writer
        self._length = environ.get("CONTENT_LENGTH", "0")
        self._encoding = environ.get("HTTP_TRANSFER_ENCODING", "").lower()
        self._awaits_invitation = environ.get("HTTP_EXPECT", "").lower() == "100-continue"
        self._received = io.BytesIO()
        self.is_unread = bool(self._encoding) or self._length != "0"

    def read(self, size: int = -1) -> bytes:
        if self.is_unread:
            try:
                self._received = io.BytesIO(self._receive())
            except OSError:
                raise BadRequest("The body was cut short.") from None
            self.is_unread = False
        return self._received.read(size)

    def _receive(self) -> bytes:
        if self._encoding not in ("", "chunked"):
            raise BadRequest("The only Transfer-Encoding that is supported is chunked.")
        size = 0 if self._encoding else _checked_size(self._length, 10, MAX_BODY_BYTES)
        if self._awaits_invitation:  # as curl does before a large body
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._writer.flush()
        return self._receive_chunks() if self._encoding else self._reader.read(size)

    def _receive_chunks(self) -> bytes:
        body = bytearray()
        while True:
            self._reader.start_head()
            digits = self._reader.readline().decode("latin-1").partition(";")[0].strip()
            size = _checked_size(digits, 16, MAX_BODY_BYTES - len(body))
            if not size:
                break
            body += self._reader.read(size)
            if self._reader.read(2) != b"\r\n":
                raise BadRequest("A chunk of the body is longer than its size says.")
        while not self._reader.readline().isspace():  # trailing headers
            pass
        return bytes(body)


def _checked_size(digits: str, base: int, most: int) -> int:
    with suppress(ValueError):
        if digits.isalnum():  # `int` alone also takes signs and underscores
            size = int(digits, base)
            if size > most:
                raise RequestEntityTooLarge(f"The body is over the limit of {MAX_BODY_BYTES >> 20} MiB.")
            return size
    raise BadRequest(f"{digits!r:.40} is not a length of a body.")
