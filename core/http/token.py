"""Finds or makes the secret that every request carries."""

import hmac
import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from muster.core.system.errors import ConfigError
from muster.core.system.files import partial_path, replace


class BadToken(ConfigError):
    """The token is malformed, or the coordinator refuses it."""


class _EmptyToken(BadToken):
    """The token file is empty, as after a power cut."""


def token_file(folder: Path | None) -> Path | None:
    """Return the token's file, or None if `MUSTER_TOKEN` gives it or there is nowhere to look."""
    if os.environ.get("MUSTER_TOKEN"):
        return None
    if os.environ.get("MUSTER_TOKEN_FILE"):
        return Path(os.environ["MUSTER_TOKEN_FILE"])
    return None if folder is None else folder / "token"


def read_token(folder: Path | None) -> str | None:
    """Return the token, or None while the coordinator has yet to create its file."""
    path = token_file(folder)
    try:
        token = (path.read_text("utf-8-sig", "replace") if path else os.environ.get("MUSTER_TOKEN", "")).strip()
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ConfigError(f"Cannot read the token file {path}: {error.strerror}.") from None
    if not token and path is None:
        raise ConfigError(
            "No token. Set MUSTER_TOKEN to the contents of the file `token` in the run folder, "
            "or set MUSTER_TOKEN_FILE to a copy of that file, or give the run folder."
        )
    if not token.strip("\0"):
        raise _EmptyToken(f"The token file {path} is empty. The coordinator makes a new token when it next starts.")
    if not re.fullmatch(r"[!-~]+", token):
        raise BadToken(f"The token in {path or 'MUSTER_TOKEN'} must be printable ASCII without spaces.")
    return token


def ensure_token(folder: Path) -> str:
    """Return the token. If there is none, create its file, readable by its owner alone."""
    with suppress(_EmptyToken):
        if (token := read_token(folder)) is not None:
            return token
    path, token = token_file(folder), secrets.token_hex(24)
    assert path is not None
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = partial_path(path)
        partial.touch(mode=0o600)
        partial.write_text(token + "\n")
        replace(partial, path)
    except OSError as error:
        raise ConfigError(f"Cannot write the token file {path}: {error.strerror}.") from None
    return token


def viewing_key(token: str) -> str:
    """Derive the key that opens only the dashboard. It may be printed, as the token cannot be worked out from it."""
    return hmac.new(token.encode(), b"muster dashboard", "sha256").hexdigest()[:32]


def simulator_key(token: str) -> str:
    """Derive the key that opens only the route for external simulators."""
    return hmac.new(token.encode(), b"muster simulator", "sha256").hexdigest()[:32]
