"""The server, on real sockets."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from flask import request, send_file

from muster.core.http.server import LOOPBACK, Server, guarded_app, listen
from muster.core.protocol.messages import MAX_BODY_BYTES
from tests.support.runs import wait_until

AUTHORIZED = {"Authorization": "Bearer secret"}
ECHO = b"POST /echo HTTP/1.1\r\nAuthorization: Bearer secret\r\n"
HEAD = ECHO + b"Content-Length: 2\r\n"
CHUNKED = ECHO + b"Transfer-Encoding: chunked\r\n\r\n"


@pytest.fixture
def server(tmp_path):
    app, listener = guarded_app(__name__, lambda: "secret"), listen(LOOPBACK, 0)
    app.post("/echo", endpoint="echo")(lambda: request.get_data() * 8)
    app.get("/file", endpoint="file")(lambda: send_file(tmp_path / "file"))
    app.get("/meet", endpoint="meet")(lambda: str(server.meeting.wait(60)))
    with closing(server := Server(app, listener)):
        server.address = listener.getsockname()
        server.start()
        yield server


def connect(server):
    return socket.create_connection(server.address, timeout=60)


def ask(connection, path, body=None, headers=AUTHORIZED):
    connection.request("POST" if body else "GET", path, body, headers)
    return (reply := connection.getresponse()).status, reply.read()


def ask_once(server, path, body=None, headers=AUTHORIZED):
    with closing(HTTPConnection(*server.address, timeout=60)) as connection:
        return ask(connection, path, body, headers)


def read_all(link):
    return b"".join(iter(lambda: link.recv(2**16), b""))


def test_one_connection_carries_bodies_and_files_of_any_size(server, tmp_path):
    with closing(HTTPConnection(*server.address, timeout=60)) as connection:
        connection.connect()
        link = connection.sock
        for size in (1, 2**16, 3 * 2**20 + 1, 1):
            (tmp_path / "file").write_bytes(data := (bytes(range(251)) * (size // 251 + 1))[:size])
            assert ask(connection, "/echo", data) == (200, 8 * data) and ask(connection, "/file") == (200, data)
        assert connection.sock is link


def test_requests_may_come_joined_or_cut_anywhere(server):
    chunks = CHUNKED + b"1;note\r\na\r\n1\r\nb\r\n0\r\nTrailer: x\r\n\r\n"
    both = chunks + b"\r\n" + HEAD + b"Connection: close\r\n\r\ncd"
    for cut in range(0, len(both), 7):
        with connect(server) as link:
            link.sendall(both[:cut])
            assert ask_once(server, "/echo", b"x")[0] == 200  # and half a request holds up no other
            link.sendall(both[cut:])
            first, second = read_all(link).split(b"HTTP/1.1 200")[1:]
            assert first.endswith(8 * b"ab") and second.endswith(8 * b"cd")


def test_a_caller_that_asks_first_is_told_to_send_its_body(server):
    with connect(server) as link:
        link.sendall(HEAD + b"Expect: 100-continue\r\nConnection: close\r\n\r\n")
        assert link.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        link.sendall(b"ab")
        assert read_all(link).endswith(8 * b"ab")


def test_any_number_of_requests_can_wait_at_once(server):
    server.meeting = threading.Barrier(40)
    with ThreadPoolExecutor(40) as pool:
        assert sorted(int(body) for _, body in pool.map(ask_once, [server] * 40, ["/meet"] * 40)) == list(range(40))


def test_a_refusal_reaches_a_caller_that_is_still_sending(server):
    status, body = ask_once(server, "/echo", bytes(3 * MAX_BODY_BYTES))
    assert status == 413 and "over the limit of 8 MiB" in json.loads(body)["error"]
    assert ask_once(server, "/echo", bytes(3 * MAX_BODY_BYTES), headers={})[0] == 401


@pytest.mark.parametrize(
    ("sent", "code"),
    [
        (b"what is this\r\n\r\n", 400),
        (b"GET http://[ HTTP/1.1\r\n\r\n", 400),
        (b"BREW /echo HTTP/1.1\r\n\r\n", 501),
        (b"GET /" + b"x" * 2**16, 431),
        (ECHO + (b"Wide: " + b"x" * 2**12 + b"\r\n") * 17, 431),
        (ECHO + b"Content-Length : 2\r\n\r\nab", 400),
        (ECHO + b"Content-Length: -1\r\n\r\nab", 400),
        (HEAD + b"Content-Length: 1\r\n\r\nab", 400),
        (HEAD + b"\r\na", 400),
        (ECHO + b"Transfer-Encoding: gzip\r\n\r\nab", 400),
        (CHUNKED + b"1\r\nab\r\n0\r\n\r\n", 400),
        (CHUNKED + b"1\r\na\r\n", 400),
        (CHUNKED + b"1\r\na\r\n%x\r\n" % MAX_BODY_BYTES, 413),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_malformed_or_cut_request_is_refused_in_json(server, sent, code):
    with connect(server) as link:
        link.sendall(sent)
        link.shutdown(socket.SHUT_WR)
        head, _, body = read_all(link).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % code) and json.loads(body)["error"]


def test_cut_headers_are_not_taken_for_a_request_without_a_body(server):
    with connect(server) as link:
        link.sendall(ECHO)
        link.shutdown(socket.SHUT_WR)
        assert read_all(link) == b""


@pytest.mark.parametrize(
    "announcement",
    [b"Content-Length: 8000000", b"Transfer-Encoding: chunked", b"Content-Length: 9\r\nExpect: 100-continue"],
)
@pytest.mark.parametrize(("route", "code"), [(b"POST /echo", b"401"), (b"GET /healthz", b"200")])
def test_a_stranger_gets_one_reply_without_its_body_being_awaited(server, announcement, route, code):
    with connect(server) as link:
        link.sendall(route + b" HTTP/1.1\r\n" + announcement + b"\r\n\r\n")
        assert read_all(link).startswith(b"HTTP/1.1 " + code)


@pytest.mark.parametrize(
    ("header", "code"), [("bearer secret", 200), ("BEARER  secret", 200), ("Bearer SECRET", 401), ("Basic secret", 401)]
)
def test_the_scheme_may_be_in_any_case_and_the_token_may_not(server, header, code):
    assert ask_once(server, "/echo", b"x", {"Authorization": header})[0] == code


def test_connections_are_closed_when_idle_or_too_many(server, monkeypatch):
    with monkeypatch.context() as patch, closing(HTTPConnection(*server.address, timeout=60)) as first:
        patch.setattr(server, "_max_connections", 1)
        assert ask(first, "/echo", b"x")[0] == 200
        with connect(server) as second:
            assert second.recv(1) == b""
        assert ask(first, "/echo", b"x")[0] == 200
    monkeypatch.setattr("muster.core.http.connection.IDLE_SECONDS", 0.01)
    with connect(server) as idle:
        assert idle.recv(1) == b""


def test_a_stranger_that_reads_no_reply_makes_room_too(monkeypatch):
    monkeypatch.setattr("muster.core.http.server.MAX_CONNECTIONS", 1)
    app, listener = guarded_app(__name__, lambda: "secret"), listen(LOOPBACK, 0)
    app.register_error_handler(401, lambda _: (bytes(2**25), 401))
    with closing(server := Server(app, listener)):
        server.address = listener.getsockname()
        server.start()
        with connect(server) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\n\r\n")
            assert stranger.recv(12) == b"HTTP/1.1 401"
            assert ask_once(server, "/healthz")[0] == 200


SHORT_OF_FILES = """
import os, resource, sys
from muster.core.http.server import LOOPBACK, Server, guarded_app, listen

resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
app, listener = guarded_app("test", lambda: "secret"), listen(LOOPBACK, 0)
app.get("/open")(lambda: str(len([open(os.devnull) for _ in range(16)])))
Server(app, listener).start()
print(listener.getsockname()[1], flush=True)
sys.stdin.read()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="sets a POSIX limit")
def test_idle_strangers_leave_room_for_files_and_for_callers_with_the_token():
    with ExitStack() as stack:
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        child = stack.enter_context(subprocess.Popen([sys.executable, "-c", SHORT_OF_FILES], **pipes))
        address = LOOPBACK, int(child.stdout.readline())
        earlier, later = (stack.enter_context(closing(HTTPConnection(*address, timeout=20))) for _ in range(2))
        assert ask(earlier, "/open") == (200, b"16")

        for sent in [b"", b"GET /open HTTP/1.1\r\n", b"GET /healthz HTTP/1.1\r\n\r\n"] * 70:
            stack.enter_context(socket.create_connection(address)).sendall(sent)

        assert ask(later, "/open") == ask(earlier, "/open") == (200, b"16")


def test_closing_lets_a_request_finish_and_ends_every_connection(server):
    server.meeting = threading.Barrier(2)
    with ThreadPoolExecutor() as pool, closing(HTTPConnection(*server.address, timeout=60)) as idle:
        assert ask(idle, "/echo", b"x")[0] == 200
        asking = pool.submit(ask_once, server, "/meet")
        wait_until(lambda: server.meeting.n_waiting)
        closed = pool.submit(server.close)
        wait_until(lambda: not server._thread.is_alive())
        server.meeting.wait()
        assert asking.result()[0] == 200 and closed.result() is None and idle.sock.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        connect(server)
