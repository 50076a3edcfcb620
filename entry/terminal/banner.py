"""What a run says as it starts."""

import shlex
from collections.abc import Sequence
from urllib.parse import urlsplit

from muster.coordinator import dashboard
from muster.core.config.layout import Layout
from muster.core.data.folder import RunFolder
from muster.core.http.client import is_loopback
from muster.core.http.token import ensure_token, simulator_key, token_file, viewing_key


def banner(layout: Layout, folder: RunFolder, url: str) -> str:
    """Return a run's first lines. This may write the token, so call it once the coordinator has opened the folder."""
    conditions = [f"{key} {limit:,.10g}" for key, limit in layout.stop if limit is not None]
    until = " or ".join(conditions) or "it is stopped: the config has no stop condition. Use Ctrl-C or `muster stop`"
    token = ensure_token(folder.path)
    lines = [f"Training {layout.name} in {folder.path}, until {until}.", watch_advice(url, token)]
    if layout.external_address is not None:
        host, port = layout.external_address
        where = f"port {port} of {host}" if port else "a port that their collector will name"
        lines.append(f"Simulators dial {where}, with MUSTER_SIMULATOR_KEY={simulator_key(token)}")
    return "\n".join(lines)


def watch_advice(url: str, token: str) -> str:
    return f"Watch it at {dashboard.link(url, viewing_key(token))}"


def join_advice(commands: Sequence[str], notices: Sequence[str], folder: RunFolder, url: str) -> str:
    """Return the commands that add workers to this run, with the notices about its code, and where its token is."""
    token = token_file(folder.path)
    prefix = f"MUSTER_TOKEN_FILE={shlex.quote(str(token))} " if token else ""
    lines = ["Workers join with:", *(f"  {prefix}{command}" for command in commands), *notices]
    if token is None:
        lines.append("They need the MUSTER_TOKEN that is set here.")
    else:
        lines.append(f"The token is in {token}. On another machine, set MUSTER_TOKEN to its contents.")
    if is_loopback(urlsplit(url).hostname or ""):
        lines.append("Only this machine can reach that address. For others, start with --host 0.0.0.0.")
    return "\n".join(lines)
