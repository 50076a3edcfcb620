"""Chooses what travels with a config: the files in its folder, for Ray, and without its secrets for `--code`."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from muster.core.config.bundle import MAX_BYTES, MAX_FILE_BYTES, MAX_FILES, Bundle
from muster.core.config.imports import walk
from muster.core.config.own_code import OwnCode
from muster.core.system.errors import ConfigError

_OUTPUTS = (".log", ".out")
"""Files that grow while a run goes on, and would give each start another hash."""
_SECRET_NAME = re.compile(
    r"(?i)(secrets?|credentials?|passwords?|(client.secret|service.account).*)(\.\w+)?|token(\.(txt|json))?"
    r"|id_(rsa|dsa|ecdsa|ed25519)|.*\.(env|pem|key|p12|pfx|jks|lic)|\..*"
)
_SECRET_TEXT = rb"""
    PRIVATE\ KEY-----
    | ://(?: [^/@:\s]*:[^/@\s{$%%<]+ | [\w-]{20,} )@  # a URL with a password or a token
    | (?i: passw(?:or)?d | (?:api|access|auth|secret|hf)_?(?:key|token)
        | (?:secret|token)(?=\W{1,9}[\w/+-]{0,40}\d)  # which ordinary code gives words to, so only with a digit
    )["'\]]*\s*[=:][ \t]*%b
    (?![A-Z]+_[A-Z_]+\b)[^"'\s{$%%<),][^"'\s{$(;]{5,}  # not a variable's name, nor a place to fill in
    (?:["']|\s*(?:\#|$))
"""
_SECRET_IN_PYTHON = re.compile(_SECRET_TEXT % rb"[\"']", re.VERBOSE)
_SECRET_IN_DATA = re.compile(_SECRET_TEXT % rb"[\"']?", re.VERBOSE | re.MULTILINE)
_SEARCHED_BYTES = 2**18
"""How much of a data file is searched for secrets. Files of credentials are small."""
_SHORTEST_SECRET = 4


class Packed(NamedTuple):
    bundle: Bundle
    notices: list[str]
    """What stays behind, and why."""


def pack_folder(code: OwnCode) -> Packed:
    """Pack the code with the other files in its folder, without hidden ones, virtual environments and run folders."""
    sizes, notices = {name: len(text) for name, text in code.files.items()}, []
    total = sum(sizes.values())
    try:
        for path in walk(code.folder):
            name = path.relative_to(code.folder).as_posix()
            if name in sizes or not path.is_file():
                continue
            if (size := path.stat().st_size) > MAX_FILE_BYTES or not name.isprintable():
                notices.append(
                    f"{name} is not sent: it is larger than {MAX_FILE_BYTES >> 20} MB, or not named in UTF-8."
                )
                continue
            sizes[name], total = size, total + size
            if len(sizes) > MAX_FILES or total > MAX_BYTES:
                raise ConfigError(
                    f"{code.folder} holds more than {MAX_FILES:,} files or {MAX_BYTES >> 20} MB, which is too much to "
                    "send. Move the config and its code to a new folder."
                )
        others = {name: (code.folder / name).read_bytes() for name in sizes if name not in code.files}
    except OSError as error:
        raise ConfigError(f"Cannot send {error.filename}, which is beside the config: {error.strerror}.") from None
    return Packed(Bundle(config=code.config, files=code.files | others), notices)


def pack_for_workers(code: OwnCode, secrets: Iterable[str]) -> Packed:
    """Pack what `--code` fetches: the folder without secrets, or only the code if the folder cannot be sent.

    Raises if the code itself holds a secret. `secrets` are those whose values are known.
    """
    values = [re.escape(secret.encode(errors="replace")) for secret in secrets if len(secret) >= _SHORTEST_SECRET]
    known = [re.compile(rb"(?<!\w)%b(?!\w)" % value) for value in values]

    def is_secret(name: str, data: bytes) -> bool:
        names = [*name.split("/"), (code.folder / name).resolve().name]  # a link may lead to one
        patterns = [_SECRET_IN_PYTHON if name.endswith(".py") else _SECRET_IN_DATA, *known]
        return any(map(_SECRET_NAME.fullmatch, names)) or any(pattern.search(data) for pattern in patterns)

    if holders := [name for name, text in code.files.items() if is_secret(name, text)]:
        raise ConfigError(f"there seems to be a secret in {', '.join(holders)}. Read it from the environment instead.")
    alone = code.bundle
    if not alone.is_within_limits:
        raise ConfigError(
            f"the code has more than {MAX_FILE_BYTES >> 20} MB in a file, or {MAX_BYTES >> 20} MB in all."
        )
    if code.folder == Path.home().resolve():
        return Packed(alone, ["Only the config and its modules are sent, as they are in your home folder."])
    try:
        whole, notices = pack_folder(code)
    except ConfigError as error:
        return Packed(alone, [f"Only the config and its modules are sent. {error}"])
    others = {
        name: data for name, data in whole.files.items() if name not in code.files and not name.endswith(_OUTPUTS)
    }
    for name in [name for name, data in others.items() if is_secret(name, data[:_SEARCHED_BYTES])]:
        notices.append(f"{name} is not sent: it seems to hold a secret.")
        del others[name]
    return Packed(Bundle(config=code.config, files=code.files | others), notices)
