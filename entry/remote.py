"""Finds a run by its folder or its URL, to ask how it is doing or to stop it."""

import socket
import time
from contextlib import suppress
from pathlib import Path

from muster.core.client import Client, Unreachable
from muster.core.errors import ConfigError, MusterError
from muster.core.folder import RunFolder, read_json
from muster.core.messages import Stop
from muster.core.status import Status


def find_status(target: str) -> tuple[Status, Client | None]:
    """The status, and the client that gave it. Without a client, it is the last one written down."""
    path = Path(target).expanduser()
    if not path.is_dir():
        if ":" not in target:
            raise ConfigError(f"{target} is neither a run folder nor a coordinator's URL.")
        client = Client(target, folder=None)
        return client.status(), client

    folder = RunFolder(path)
    if not folder.status.exists():
        folder.refuse_seeds()
        raise ConfigError(f"{path} holds no run.")
    address = read_json(folder.address)
    url = address.get("url" if address.get("host") == socket.gethostname() else "url_from_outside")
    if url is not None and not folder.summary.exists():
        with suppress(MusterError):  # the port may be another program's by now
            client = Client(url, path)
            if (status := client.status()).run == address["run"]:
                return status, client
    return Status.model_validate(read_json(folder.status)), None


def stop(target: str) -> str:
    """Ask the run to checkpoint and end, and wait until its coordinator has gone."""
    status, client = find_status(target)
    if status.phase == "ended":
        return f"{status.name} has ended already."
    if client is None:
        raise MusterError(f"No coordinator answers for {target}. If it is running, give its URL.")
    client.stop(Stop())
    with suppress(Unreachable):  # once it has gone, its summary is written and its folder is free
        while client.status().incarnation == status.incarnation:  # the coordinator bounds how long that takes
            time.sleep(0.1)
    return f"Stopped {status.name}. Continue it with --resume --dir {status.dir}"
