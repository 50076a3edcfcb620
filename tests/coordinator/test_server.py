import socket
from contextlib import ExitStack, closing

from flask import Flask, request
from waitress.channel import HTTPChannel

from muster.coordinator import server as crowd
from muster.core.http.server import LOOPBACK, listen
from tests.machines.cluster import http
from tests.support.runs import wait_until


def echo_server():
    app = Flask(__name__)
    app.post("/")(lambda: request.get_data() * 8)
    server = crowd.ScalableServer(app, listen(LOOPBACK, 0), threads=2)
    server.start()
    return server


def connect(server):
    return socket.create_connection((LOOPBACK, int(server.url.rpartition(":")[2])), timeout=60)


def test_requests_are_answered_without_a_look_at_idle_connections(monkeypatch):
    monkeypatch.setattr(crowd, "_ASK_ALL_SECONDS", 1000)
    asked, readable = [], HTTPChannel.readable
    monkeypatch.setattr(HTTPChannel, "readable", lambda self: asked.append(self.addr[1]) or readable(self))
    with closing(echo_server()) as server, ExitStack() as stack:
        idle = {stack.enter_context(connect(server)).getsockname()[1] for _ in range(20)}
        wait_until(lambda: idle <= set(asked))
        asked.clear()
        for size in (1, 3 * 2**20, 1):  # the large reply is more than waitress will buffer
            assert http("POST", server.url, data=b"x" * size).content == b"x" * 8 * size
        assert asked and not idle & set(asked)


def test_a_connection_that_stays_idle_is_closed():
    with closing(echo_server()) as server, connect(server) as idle:
        server._server.adj.channel_timeout = server._server.adj.cleanup_interval = 0
        server._server.next_channel_cleanup = 0
        assert idle.recv(1) == b""
