"""The dashboard's routes. They are an app of their own, so that its key and its cookie can open no others."""

import hashlib
import hmac
import importlib.metadata
import threading
from collections.abc import Callable
from pathlib import Path

from flask import Flask, Response, abort, redirect, request, send_file
from pydantic_core import to_json
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.wrappers import Response as BaseResponse

from muster.coordinator.dashboard import PATH
from muster.coordinator.dashboard.curves import Curves
from muster.core.dotted import dotted
from muster.core.folder import RunFolder, read_json
from muster.core.status import Status
from muster.core.timing import shares_of

_STATIC = Path(__file__).with_name("static")
_WAIT_SECONDS = 2.0
_WAITING_PAGES = 3
"""Each holds one of the server's threads, and the workers need those more."""

_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
"""Plotly adds an empty style element, and fills it from its script. Its style for maps is blocked, and not needed."""

_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; connect-src 'self'; img-src data:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}

Look = Callable[[], tuple[Status, bool]]
"""Gives the run's status, and whether it comes from a coordinator that is running."""


def add_dashboard(parent: Flask, folder: RunFolder, key: str, look: Look, ended: threading.Event | None = None) -> None:
    """A page waits on `ended` between updates, so that it learns the outcome before the coordinator has gone."""
    app = Flask(__name__, static_folder=None)
    curves = Curves(folder.metrics)
    seats = threading.Semaphore(_WAITING_PAGES)
    cookie = f"muster-{hashlib.sha256(key.encode()).hexdigest()[:12]}"  # all ports of a host share their cookies

    @app.before_request
    def check_key() -> None:
        given = request.args.get("key", request.cookies.get(cookie, ""))
        if not hmac.compare_digest(given.encode(), key.encode()):
            abort(401, "The key is missing or wrong. Open the whole link that `muster run` or `muster status` printed.")

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    @app.get("/")
    def page() -> BaseResponse:
        if "key" not in request.args:
            return send_file(_STATIC / "index.html", "text/html")
        response = redirect("./", 303)
        # Without a path, the cookie is for this directory alone, also behind a proxy that adds a prefix.
        response.set_cookie(cookie, key, path=None, httponly=True, samesite="Lax")
        return response

    @app.get("/<any('page.js', 'charts.js', 'page.css'):name>")
    def asset(name: str) -> Response:
        return send_file(_STATIC / name, "text/css" if name.endswith(".css") else "text/javascript")

    @app.get("/plotly.js")
    def plotly() -> Response:
        script = importlib.metadata.distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
        return send_file(str(script), "text/javascript")

    @app.get("/state")
    def state() -> Response:
        if ended is not None and "wait" in request.args and seats.acquire(blocking=False):
            ended.wait(_WAIT_SECONDS)
            seats.release()
        status, is_live = look()  # before the curves, so that an ended run comes with its last rows
        roles = [name.partition("/")[0] for name in status.phase_seconds]
        body = {
            "status": status,
            "is_live": is_live,
            "time_shares": {role: shares_of(status.phase_seconds, role) for role in roles},
            "config": dotted(read_json(folder.config)),
            **curves.latest(),
        }
        return Response(to_json(body, inf_nan_mode="null"), mimetype="application/json")

    parent.wsgi_app = DispatcherMiddleware(parent.wsgi_app, {PATH: app})  # type: ignore[method-assign]
