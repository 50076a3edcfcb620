"""Keeps the user's own code out of whatever is sent or stored.

A config that leaves its process has a placeholder wherever it held code: a live object, or an import
path. Only a local config can fill a placeholder in, so nothing read from the network or from a run
folder is ever imported. The placeholder of an object has its fingerprint, by which two are told apart.
A secret, such as a password, is kept out in the same way.
"""

import functools
import importlib
import json
import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, get_args

import numpy as np

from muster.core.config.fingerprint import fingerprint, name_of, place_of
from muster.core.config.section import Section, section_of
from muster.core.config.settings import Settings
from muster.core.system.errors import ConfigError, refuse_exit

Json = dict[str, Any]
Place = tuple[str | int, ...]

_CODE, _FINGERPRINT, _TUPLE = "$code", "$fingerprint", "$tuple"
_SECRET = "a secret"
_PATHS, PATHS_AS_GIVEN = "$paths", "$paths_as_given"
"""Placeholder keys: an object's paths relative to the config's folder, and a digest of them as given."""
_PASSWORD = "password|passwd|passphrase"
_ANY_SECRET = f"{_PASSWORD}|secret|token|credential|authorization|(?:api|access|private|secret|licen[cs]e).?key"
_PASSWORD_NAME, _SECRET_NAME = (re.compile(rf"(?i)(?:{names})s?(?:_?\d+)?$") for names in (_PASSWORD, _ANY_SECRET))
_SECRET_IN_TEXT = re.compile(
    rf"(?i)(://[^/@:\s]*:(?!\d+/)|://(?=[\w-]{{20,}}@))\S+(?=@)|((?:{_ANY_SECRET})=|--(?:{_ANY_SECRET}) )[^&;\s]+"
)
"""Matches a URL's password or token, and the value of `token=...` in a query, a connection string or a command."""
_SECRET_GIVEN = re.compile(rf"(?is)((?:{_ANY_SECRET})s?(?:_?\d+)?['\"]?(?:\s*[=:]|\.\w+\s*=|['\"],)).+")
"""Matches a secret's name in an argument, as in `password=`, `'token':` or `credentials.user=`, and all after it."""
_MAY_HOLD_SECRETS = ("kwargs", "eval_kwargs", "controls", "eval_controls")
_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")


def is_import_path(text: str) -> bool:
    return _IMPORT_PATH.fullmatch(text) is not None


def resolve(code: Any, key: str) -> Any:
    """Import `"module:name"`. Anything but a string is already the object itself."""
    if not isinstance(code, str):
        return code
    if not is_import_path(code):
        raise ConfigError(f"{key}: {code!r} is not an import path. Write it as 'module:name'.")
    module, _, name = code.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except SystemExit as error:
        raise refuse_exit(error, f"{key}: cannot import {code!r}") from None
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}: cannot import {code!r}: {error}. Install it, or put it beside the config file."
        ) from error


def strip_code(value: Any, at: Place = ()) -> Any:
    """Return a config's JSON form, with placeholders for code and secrets."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | bytes | int) and (hidden := _hidden(value, at)) is not None:
        return {_CODE: hidden}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: strip_code(item, (*at, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = [strip_code(item, place) for item, place in _items(value, at)]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    if isinstance(value, str):
        return {_CODE: value} if _names_code(value, at) else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    digest, paths = fingerprint(value, with_weights=at[:1] != ("policy",))
    placeholder: Json = {_CODE: name_of(value), _FINGERPRINT: digest}
    if paths:
        as_given = fingerprint([path.as_posix() for path in paths], with_weights=False)[0]
        placeholder |= {_PATHS: list(map(place_of, paths)), PATHS_AS_GIVEN: as_given}
    return placeholder


def hide_secrets(stored: Any, at: Place = ()) -> Any:
    """Replace the secrets in a stored config with placeholders. Earlier releases stored them in plain text."""
    if isinstance(stored, dict) and not _is_code(stored):
        return {key: hide_secrets(item, at if key == _TUPLE else (*at, key)) for key, item in stored.items()}
    if isinstance(stored, list):
        return [hide_secrets(item, place) for item, place in _items(stored, at)]
    return strip_code(stored, at) if isinstance(stored, str | int) else stored


def hide_in_text(text: str, known: Collection[str]) -> str:
    """Return the text with `***` in place of each known secret, and of any password or token in a URL."""
    hidden = _SECRET_IN_TEXT.sub(r"\1\2***", text)
    for secret in known:
        hidden = hidden.replace(secret, "***")
    return hidden


def hide_in_command(arguments: Sequence[str], known: Collection[str]) -> list[str]:
    """Return a command line with `***` in place of each known secret, and of all that follows a secret's name."""
    shown = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_secret = before.startswith("-") and _SECRET_NAME.search(before)
        hidden = hide_in_text(_SECRET_GIVEN.sub(r"\1***", argument), known)
        shown.append("***" if is_secret else os.fsencode(hidden).decode(errors="replace"))
    return shown


def secrets_in(value: Any, at: Place = ()) -> Iterator[str]:
    """Yield each secret that `strip_code` keeps out of this config."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from secrets_in(item, (*at, key))
    elif isinstance(value, list | tuple):
        for item, place in _items(value, at):
            yield from secrets_in(item, place)
    elif isinstance(value, str | bytes | int) and (hidden := _hidden(value, at)) is not None:
        text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
        if hidden == _SECRET:
            yield text
        else:
            yield from (match[0].removeprefix(match[1] or match[2]) for match in _SECRET_IN_TEXT.finditer(text))


def restore_code(value: Any, local: Json | None, at: Place = ()) -> Any:
    """Undo `strip_code`: the values are the sender's, and the code is the local config's."""
    if _is_code(value):
        return _local_code(local, at, value[_CODE])
    if isinstance(value, dict) and _TUPLE in value:
        return tuple(restore_code(value[_TUPLE], local, at))
    if isinstance(value, dict):
        return {key: restore_code(item, local, (*at, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [restore_code(item, local, (*at, index)) for index, item in enumerate(value)]
    if isinstance(value, str) and _names_code(value, at):
        return _local_code(local, at, value)
    return value


def differences(first: Any, second: Any, at: str = "") -> dict[str, str]:
    """Compare two JSON values, and return "first, not second" for each dotted key that differs."""
    if _is_code(first) and _is_code(second) and first[_CODE] == second[_CODE]:
        differing = {key for key in first.keys() & second.keys() if first[key] != second[key]}  # older files lack some
        if differing >= {_PATHS, PATHS_AS_GIVEN}:
            return {at: f"{', '.join(first[_PATHS]):.200}, not {', '.join(second[_PATHS]):.200}"}
        return {at: f"another {first[_CODE]}, with other values"} if _FINGERPRINT in differing else {}
    if isinstance(first, dict) and isinstance(second, dict) and not (_is_code(first) or _is_code(second)):
        pairs = [(key, first.get(key), second.get(key)) for key in first | second]
    elif isinstance(first, list) and isinstance(second, list) and len(first) == len(second) and _has_dict(first):
        pairs = list(zip(range(len(first)), first, second, strict=True))
    else:
        return {} if first == second else {at: f"{_show(first)}, not {_show(second)}"}
    found: dict[str, str] = {}
    for key, ours, theirs in pairs:
        found |= differences(ours, theirs, at if key == _TUPLE else f"{at}.{key}".removeprefix("."))
    return found


def other_code(sent: Any, own: Any, at: str = "") -> dict[str, str]:
    """Return the keys whose code or data differ between `sent` and `own`, its restored and stripped copy."""
    if _is_code(sent):
        if any(path.startswith("../") for path in sent.get(_PATHS, ())):  # each machine may mount such data elsewhere
            sent = {key: item for key, item in sent.items() if key != _PATHS}
        is_path = [_is_code(side) and ":" in str(side[_CODE]) for side in (sent, own)]
        is_comparable = _is_code(own) or at.startswith("env.")  # a policy's setting may turn plain text into an object
        return differences(own, sent, at) if is_comparable and is_path[0] == is_path[1] else {}
    found: dict[str, str] = {}
    if isinstance(sent, dict | list) and type(own) is type(sent):
        for key in sent if isinstance(sent, dict) else range(len(sent)):
            found |= other_code(sent[key], own[key], at if key == _TUPLE else f"{at}.{key}".removeprefix("."))
    return found


def _is_code(value: Any) -> bool:
    return isinstance(value, dict) and _CODE in value


def _has_dict(items: list[Any]) -> bool:
    return any(isinstance(item, dict) or (isinstance(item, list) and _has_dict(item)) for item in items)


def _show(value: Any) -> str:
    return f"{value[_CODE] if _is_code(value) else json.dumps(value):.200}"


def _hidden(value: str | bytes | int, at: Place) -> str | None:
    """Return what to store in place of this value if it is or holds a secret, or else None."""
    names = [step for step in at if isinstance(step, str)]
    is_of_env = len(names) > 1 and names[0] == "env" and names[1] in _MAY_HOLD_SECRETS
    if not (is_of_env or at[:1] in (("policy",), ("tracking",))) or "groups" in at[:2] or isinstance(value, bool):
        return None
    pattern = _PASSWORD_NAME if isinstance(value, int) else _SECRET_NAME  # a count of tokens is no secret
    if value and any(map(pattern.search, names)):
        return _SECRET
    if isinstance(value, str) and _SECRET_IN_TEXT.search(value):
        return _SECRET_IN_TEXT.sub(r"\1\2***", value)
    return None


def _items(values: Sequence[Any], at: Place) -> Iterator[tuple[Any, Place]]:
    """Yield each item of a list with its place. An argument after an option, such as `--password`, has its name too."""
    for index, value in enumerate(values):
        option = values[index - 1] if index else None
        if isinstance(option, str) and option.startswith("-") and isinstance(value, str):
            yield value, (*at, index, option)
        else:
            yield value, (*at, index)


def _names_code(text: str, at: Place) -> bool:
    if at == ("env", "id"):  # Gymnasium imports whatever stands before a colon
        return ":" in text.removeprefix("ale_py:")
    return is_import_path(text) and _may_hold_code(Settings, at)


def _may_hold_code(section: type[Section], at: Place) -> bool:
    """Return whether the setting at this place may hold code, as any does unless its type rules objects out."""
    name, *rest = [step for step in at if isinstance(step, str)] or [""]
    if (field := section.model_fields.get(name)) is None:
        return True
    inner = section_of(field)
    return _may_hold_code(inner, tuple(rest)) if inner else _allows_any(field.annotation)


def _allows_any(kind: Any) -> bool:
    return kind is Any or any(map(_allows_any, get_args(kind)))


def _local_code(local: Any, at: Place, name: object) -> Any:
    key = ".".join(map(str, at))
    what = _SECRET if name == _SECRET or "***" in str(name) else f"your own code ({name})"
    if local is None:
        raise ConfigError(
            f"{key} is {what}, which Muster takes only from a local config. "
            "Pass the config file with --config FILE, or with config=... in Python."
        )
    try:
        code = functools.reduce(lambda section, step: section[step], at, local)
    except (LookupError, TypeError):
        raise ConfigError(f"{key} is {what}, but the --config file has no {key}.") from None
    if at[-1] == "type" and isinstance(code, str) and not _names_code(code, at):
        raise ConfigError(f"{key} is your own code ({name}), but the --config file has {code!r}. Give the run's file.")
    return code
