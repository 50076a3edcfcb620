"""The dashboard's routes. They are an app of their own, so that its key and its cookie can open no others."""

import functools
import hashlib
import hmac
import io
import secrets
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from flask import Flask, Response, jsonify, make_response, redirect, render_template, request, send_file
from pydantic_core import to_json
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response as BaseResponse

from muster.coordinator.dashboard import PATH
from muster.coordinator.dashboard.curves import Curves
from muster.coordinator.dashboard.open_pages import OpenPages
from muster.coordinator.dashboard.state import page_state
from muster.core.data.folder import RunFolder
from muster.core.http.client import is_loopback
from muster.core.http.token import token_file
from muster.core.protocol.status import Status
from muster.core.protocol.verdict import command_line
from muster.core.system.errors import MusterError

_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
"""Plotly fills an empty style element from its script. Its styles for maps stay blocked, as the page has no map."""

_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}
_TYPES = {".js": "text/javascript", ".css": "text/css"}
"""Python would look these types up in the Windows registry, which often has them wrong."""


def add_dashboard(
    parent: Flask, folder: RunFolder, key: str, look: Callable[[], Status], pages: OpenPages | None = None
) -> None:
    """Mount the dashboard in `parent`. Only a coordinator gives `pages`, to tell them the outcome before it exits."""
    app = Flask(__name__, static_url_path="", template_folder="static")
    curves = Curves(folder.metrics)
    cookie = f"muster-{hashlib.sha256(key.encode()).hexdigest()[:12]}"  # all ports of a host share their cookies

    @app.before_request
    def check_key() -> tuple[str, int] | None:
        given = request.args.get("key", request.cookies.get(cookie, ""))
        if hmac.compare_digest(given.encode(), key.encode()):
            return None
        return _locked_page(folder, is_coordinator=pages is not None), 401

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        if response.status_code == 200 and (known := _TYPES.get(Path(request.path).suffix)):
            response.mimetype = known
        return response

    @app.get("/")
    def page() -> BaseResponse:
        if "key" in request.args:
            response = redirect("./", 303)
            # Without a path, the cookie is for this directory alone, also behind a proxy that adds a prefix.
            response.set_cookie(cookie, key, path=None, httponly=True, samesite="Lax")
            return response
        page = secrets.token_hex(8)
        if pages is not None:
            pages.see(page)
        command = command_line("muster", "status", folder.path, "--serve")
        return make_response(render_template("index.html", page=page, command=command))

    @app.get("/plotly.js")
    def plotly() -> Response:
        script, version = _plotly()
        return send_file(io.BytesIO(script), _TYPES[".js"], etag=version)

    @app.get("/state")
    def state() -> Response:
        if pages is not None and "page" in request.args and not pages.is_over.is_set():
            pages.see(request.args["page"])
        if pages is not None and "wait" in request.args:
            pages.wait_for_end()
        is_last = pages is not None and pages.is_over.is_set()
        in_sight = None if is_last else request.args.getlist("metric")  # after the last state, a page cannot ask
        try:  # the curves last, so that an ended run comes with all its rows
            body = {"is_last": is_last, **page_state(look(), folder), **curves.latest(in_sight)}
        except (MusterError, OSError, ValueError) as error:  # as while the folder is being replaced
            body = {"unreadable": f"The run cannot be read: {error}"}
        return Response(to_json(body, inf_nan_mode="null"), mimetype="application/json")

    @app.get("/leave")
    def leave() -> Response:
        if pages is not None:
            pages.forget(request.args.get("page", ""))
        return jsonify(ok=True)

    mounted = DispatcherMiddleware(parent.wsgi_app, {PATH: app})

    def dispatch(environ: Any, start_response: Any) -> Iterable[bytes]:
        if environ["PATH_INFO"] not in ("/", PATH):
            return mounted(environ, start_response)
        relative = f".{PATH}/?{environ.get('QUERY_STRING', '')}".rstrip("?")  # so that a proxy's prefix stays
        return redirect(relative)(environ, start_response)

    parent.wsgi_app = dispatch  # type: ignore[method-assign]


def _locked_page(folder: RunFolder, *, is_coordinator: bool) -> str:
    """Render the page for a browser without the key. It names the run folder only over loopback or an SSH tunnel."""
    is_local = is_loopback(request.remote_addr or "") and is_loopback(urlsplit(request.host_url).hostname or "")
    words = ["muster", "status", folder.path if is_local else "RUN_FOLDER", *([] if is_coordinator else ["--serve"])]
    needs_token = is_coordinator and token_file(folder.path) != folder.path / "token"
    return render_template("locked.html", command=command_line(*words), needs_token=needs_token)


@functools.cache
def _plotly() -> tuple[bytes, str]:
    """Return plotly.js and its version."""
    from plotly.offline import get_plotlyjs, get_plotlyjs_version  # type: ignore[import-untyped]

    return get_plotlyjs().encode(), get_plotlyjs_version()
