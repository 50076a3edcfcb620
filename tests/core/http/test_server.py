"""The server, on real sockets."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from flask import Flask, request, send_file

from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.protocol.messages import MAX_BODY_BYTES
from tests.support.runs import wait_until

HEAD = b"POST /echo HTTP/1.1\r\nContent-Length: 2\r\n"


@pytest.fixture
def server(tmp_path):
    app, listener = Flask(__name__), listen(LOOPBACK, 0)
    app.post("/echo", endpoint="echo")(lambda: request.get_data() * 8)
    app.get("/file", endpoint="file")(lambda: send_file(tmp_path / "file"))
    app.get("/meet", endpoint="meet")(lambda: str(server.meeting.wait(60)))
    with closing(server := Server(app, listener)):
        server.address = listener.getsockname()
        server.start()
        yield server


def connect(server):
    return socket.create_connection(server.address, timeout=60)


def ask(connection, path, body=None):
    connection.request("POST" if body else "GET", path, body)
    return (reply := connection.getresponse()).status, reply.read()


def ask_once(server, path, body=None):
    with closing(HTTPConnection(*server.address, timeout=60)) as connection:
        return ask(connection, path, body)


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
    both = HEAD + b"\r\nab" + HEAD + b"Connection: close\r\n\r\ncd"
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
    with connect(server) as link:
        link.sendall(b"what is this\r\n\r\n")
        head, _, body = read_all(link).partition(b"\r\n\r\n")
        assert b" 400 " in head and json.loads(body)["error"]


def test_connections_are_closed_when_idle_or_too_many(server, monkeypatch):
    monkeypatch.setattr("muster.core.http.server.MAX_CONNECTIONS", 1)
    with closing(HTTPConnection(*server.address, timeout=60)) as first:
        assert ask(first, "/echo", b"x")[0] == 200
        with connect(server) as second:
            assert second.recv(1) == b""
        assert ask(first, "/echo", b"x")[0] == 200
    monkeypatch.undo()
    monkeypatch.setattr("muster.core.http.connection.IDLE_SECONDS", 0.01)
    with connect(server) as idle:
        assert idle.recv(1) == b""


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
