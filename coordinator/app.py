"""The coordinator's HTTP routes."""

from collections.abc import Callable
from typing import Any

from flask import Flask, Response, jsonify, request, send_file
from pydantic import BaseModel

from muster.coordinator.coordinator import Coordinator
from muster.coordinator.dashboard.open_pages import OpenPages
from muster.coordinator.dashboard.routes import add_dashboard
from muster.coordinator.records.store import BadTransfer
from muster.coordinator.roster import Refused
from muster.core.data.folder import RunFolder
from muster.core.http.bodies import parse_json, validate
from muster.core.http.server import guarded_app
from muster.core.http.token import viewing_key
from muster.core.protocol import messages
from muster.core.protocol.status import Status

_STATUS_CODES = {BadTransfer: 400, FileNotFoundError: 404, Refused: 409, messages.Forgotten: 410}


class _Versioned(BaseModel):
    """The one field that a join has in every version of the protocol."""

    protocol: int = messages.PROTOCOL


class _Chunk(BaseModel):
    offset: messages.Natural = 0
    size: messages.Natural | None = None


Posts = dict[str, tuple[type[BaseModel], Callable[[Any], BaseModel]]]
"""For each POST route, the type of its body and the function that answers it."""


def watching_app(folder: RunFolder, token: str, pages: OpenPages, look: Callable[[], Status], posts: Posts) -> Flask:
    """Make an app that serves the dashboard, the status that `look` returns, and the given POST routes."""
    app = guarded_app(__name__, lambda: token)
    add_dashboard(app, folder, viewing_key(token), look, pages)

    @app.post(f"/v1/<any({', '.join(posts)}):route>")
    def post(route: str) -> Response:
        message_type, handle = posts[route]
        body = parse_json(request.get_data())
        if route == "join":
            _check_protocol(validate(_Versioned, body).protocol)
        return _reply(handle(validate(message_type, body)))

    @app.get("/v1/status")
    def status() -> Response:
        return _reply(look())

    return app


def create_app(coordinator: Coordinator, token: str, pages: OpenPages | None = None) -> Flask:
    posts: Posts = {
        "join": (messages.Join, coordinator.join),
        "ready": (messages.Ready, coordinator.ready),
        "poll": (messages.Poll, coordinator.poll),
        "heartbeat": (messages.Heartbeat, coordinator.heartbeat),
        "recovery": (messages.FromWorker, coordinator.recovery),
        "leave": (messages.Leave, coordinator.leave),
        "stop": (messages.Stop, coordinator.stop),
    }
    app = watching_app(coordinator.folder, token, pages or OpenPages(), coordinator.status, posts)

    @app.get("/v1/code/<sha256>")
    def code(sha256: str) -> Response:
        return _reply(coordinator.offer(sha256))

    @app.get("/v1/files/<path:name>")
    def download(name: str) -> Response:
        return send_file(coordinator.store.path(name), "application/octet-stream", conditional=False, etag=False)

    @app.put("/v1/files/<path:name>")
    def upload(name: str) -> Response:
        data = request.get_data()
        chunk = validate(_Chunk, request.args.to_dict())
        coordinator.receive(name, chunk.offset, len(data) if chunk.size is None else chunk.size, data)
        return jsonify(ok=True)

    def refuse(error: Exception) -> tuple[Response, int]:
        code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
        return jsonify(error="There is no such file." if code == 404 else str(error)), code

    for kind in _STATUS_CODES:
        app.register_error_handler(kind, refuse)
    return app


def _check_protocol(theirs: int) -> None:
    if theirs != messages.PROTOCOL:
        raise Refused(
            f"it speaks protocol {theirs}, and the coordinator {messages.PROTOCOL}. Install the same Muster on both."
        )


def _reply(message: BaseModel) -> Response:
    return Response(message.model_dump_json(), mimetype="application/json")
