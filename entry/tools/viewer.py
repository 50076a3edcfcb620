"""Serves the dashboard from a run folder, with no coordinator."""

import secrets
import time
from contextlib import closing
from pathlib import Path

from flask import Flask

from muster.coordinator import dashboard
from muster.coordinator.dashboard.routes import add_dashboard
from muster.core.data.folder import RunFolder, read_json
from muster.core.http.server import LOOPBACK, Server, listen
from muster.core.system.processes import on_stop_signals
from muster.entry.launch.remote import folder_status


def viewer_app(path: Path, key: str) -> Flask:
    folder = RunFolder(path.absolute())
    app = Flask(__name__, static_folder=None)
    add_dashboard(app, folder, key, lambda: folder_status(folder.path)[0])
    return app


def serve_dashboard(path: Path) -> None:
    """Serve a run folder's dashboard until Ctrl-C, under a new key: the folder may be read-only and have no token."""
    read_json(RunFolder(path).config)  # if it is damaged, say so here and not in the browser
    key = secrets.token_hex(16)
    signals: list[int] = []
    server = Server(viewer_app(path, key), listen(LOOPBACK, 0))
    with on_stop_signals(signals.append), closing(server):
        server.start()
        print(f"Serving its dashboard, until Ctrl-C, at {dashboard.link(server.url, key)}", flush=True)
        while not signals:
            time.sleep(0.2)
