"""Finds a run by its folder or its URL, to ask how it is doing or to stop it."""

import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from muster.core.data.folder import Address, RunFolder, read_record
from muster.core.http.client import Client, Unreachable
from muster.core.http.token import BadToken, read_token, token_file
from muster.core.protocol.messages import Stop
from muster.core.protocol.status import Status
from muster.core.protocol.verdict import command_line
from muster.core.system.errors import ConfigError, MusterError

_REMIND_SECONDS = 15.0
STALE_SECONDS = 60.0
"""A live coordinator writes its status more often than this, even on a slow disk."""
_NEXT_WRITE_SECONDS = 12.0
"""How long to wait for the next status to be written, which is due every 5 seconds."""


def find_status(target: str) -> tuple[Status, Client | None]:
    """Return a run's status, and the client that gave it. With no client, the status is the last one in the folder."""
    path = Path(target).expanduser()
    if path.is_dir():
        return folder_status(path)
    if ":" not in target:
        raise ConfigError(f"{target} is neither a run folder nor a coordinator's URL.")
    client = Client(target, folder=None)
    return client.status(), client


def folder_status(path: Path) -> tuple[Status, Client | None]:
    folder = RunFolder(path)
    if not folder.status.exists():
        folder.refuse_seeds()
        raise ConfigError(f"{path} holds no run of its own. `muster runs` lists those in the folders below it.")
    if folder.address.exists() and not folder.summary.exists():
        live = _ask(folder)
        if live is not None:
            return live
    last = read_record(folder.status, Status)
    state = "ended" if last.phase == "ended" else "not answering"
    return last.model_copy(update={"state": state, "dir": str(path.resolve())}), None  # it may have been moved


def _ask(folder: RunFolder) -> tuple[Status, Client] | None:
    """Ask the coordinator at the folder's address. Return None unless it serves this very folder."""
    address = read_record(folder.address, Address)
    url = address.url if address.host == socket.gethostname() else address.url_from_outside
    if url is None:
        return None
    try:
        client = Client(url, folder.path)
        status = client.status()
    except MusterError as error:  # once the coordinator has gone, the port may be another program's
        if isinstance(error, BadToken) and time.time() - folder.status.stat().st_mtime < STALE_SECONDS:
            raise
        return None
    return (status, client) if status.run == address.run and not _is_copy(folder, status) else None


def _is_copy(folder: RunFolder, live: Status) -> bool:
    """Return whether the folder is a copy of the coordinator's. From another machine, only an old copy shows."""
    if _is_visible(live):
        return not folder.path.samefile(live.dir)
    return live.seconds - read_record(folder.status, Status).seconds > STALE_SECONDS


def _is_visible(live: Status) -> bool:
    """Return whether this process sees the coordinator's folder under the coordinator's own path."""
    probe = RunFolder(Path(live.dir)).probe(live.incarnation)
    return live.host == socket.gethostname() and os.access(probe, os.F_OK)


def _is_being_written(folder: RunFolder) -> bool:
    """Return whether a coordinator writes the folder's status again within a short wait. None writes to a copy."""

    def written_at() -> int:
        with folder.status.open("rb") as file:  # opening it makes a network disk drop its cached times
            return os.fstat(file.fileno()).st_mtime_ns

    before, deadline = written_at(), time.monotonic() + _NEXT_WRITE_SECONDS
    while written_at() == before:
        if time.monotonic() > deadline:
            return False
        time.sleep(0.1)
    return True


def stop(target: str, say: Callable[[str], None] = print) -> str:
    """Ask the run to checkpoint and end, and wait until its coordinator has gone."""
    status, client = find_status(target)
    if status.phase == "ended":
        return f"{status.name} has ended already."
    path = Path(target).expanduser()
    if client is not None and path.is_dir() and not _is_visible(status) and not _is_being_written(RunFolder(path)):
        client = None
    if client is None:
        if read_record(RunFolder(path).address, Address).url and read_token(path) is None:
            raise BadToken(f"There is no token file {token_file(path)}. Set MUSTER_TOKEN to the run's token.")
        raise MusterError(f"No coordinator serves {target}, so nothing was stopped. Give a live run's folder or URL.")
    client.stop(Stop())
    said_at = time.monotonic()
    with suppress(Unreachable):  # once it has gone, its summary is written and its folder is free
        while (latest := client.status()).incarnation == status.incarnation:
            if time.monotonic() - said_at >= _REMIND_SECONDS and latest.phase != "ended":
                said_at = time.monotonic()
                say(f"Waiting for {latest.waiting_for}")
            time.sleep(0.1)
    return f"Stopped {status.name}. Continue it with {command_line('--resume', '--dir', status.dir)}"
