"""Keeps the user's own code out of whatever is sent or stored.

A config that leaves its process has a placeholder wherever it held code: a live object, or an import
path. Only a local config can fill a placeholder in, so nothing read from the network or from a run
folder is ever imported.
"""

import functools
import importlib
import json
import math
import re
from typing import Any

import numpy as np

from muster.core.errors import ConfigError

Json = dict[str, Any]
Place = tuple[str | int, ...]

_CODE, _TUPLE = "$code", "$tuple"
_IMPORT_PATH = re.compile(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*")
_SECTIONS_WITH_CODE = ("env", "policy")


def resolve(code: Any, key: str) -> Any:
    """Import `"module:name"`. Anything but a string is already the object itself."""
    if not isinstance(code, str):
        return code
    if not _IMPORT_PATH.fullmatch(code):
        raise ConfigError(f"{key}: {code!r} is not an import path. Write it as 'module:name'.")
    module, _, name = code.partition(":")
    try:
        return functools.reduce(getattr, name.split("."), importlib.import_module(module))
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{key}: cannot import {code!r}: {error}. Install it, or put it beside the config file."
        ) from error


def strip_code(value: Any, at: Place = ()) -> Any:
    """The JSON form of a config."""
    if isinstance(value, np.generic):
        value = value.item()
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {key: strip_code(item, (*at, key)) for key, item in value.items()}
    if type(value) in (list, tuple):
        items = [strip_code(item, (*at, index)) for index, item in enumerate(value)]
        return {_TUPLE: items} if isinstance(value, tuple) else items
    if isinstance(value, str):
        return {_CODE: value} if _is_import_path(value, at) else value
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return {_CODE: getattr(value, "__qualname__", type(value).__name__)}


def restore_code(value: Any, local: Json | None, at: Place = ()) -> Any:
    """Undo `strip_code`: the values are the sender's, and the code is the local config's."""
    if isinstance(value, dict) and _CODE in value:
        return _local_code(local, at, value[_CODE])
    if isinstance(value, dict) and _TUPLE in value:
        return tuple(restore_code(value[_TUPLE], local, at))
    if isinstance(value, dict):
        return {key: restore_code(item, local, (*at, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [restore_code(item, local, (*at, index)) for index, item in enumerate(value)]
    if isinstance(value, str) and _is_import_path(value, at):
        return _local_code(local, at, value)
    return value


def differences(first: Any, second: Any, at: str = "") -> dict[str, str]:
    """Where two JSON values differ: each dotted key with "first, not second"."""
    if isinstance(first, dict) and isinstance(second, dict):
        found: dict[str, str] = {}
        for key in first | second:
            found |= differences(first.get(key), second.get(key), f"{at}.{key}" if at else key)
        return found
    return {} if first == second else {at: f"{json.dumps(first):.200}, not {json.dumps(second):.200}"}


def _is_import_path(text: str, at: Place) -> bool:
    if at == ("env", "id"):  # Gymnasium imports whatever stands before a colon
        return ":" in text.removeprefix("ale_py:")
    return bool(at) and at[0] in _SECTIONS_WITH_CODE and _IMPORT_PATH.fullmatch(text) is not None


def _local_code(local: Any, at: Place, name: object) -> Any:
    key = ".".join(map(str, at))
    if local is None:
        raise ConfigError(
            f"{key} is your own code ({name}), and Muster takes code only from a local config. "
            "Pass the config file with --config FILE, or with config=... in Python."
        )
    try:
        code = functools.reduce(lambda section, step: section[step], at, local)
    except (LookupError, TypeError):
        raise ConfigError(f"{key} is your own code ({name}), but the --config file has no {key}.") from None
    if at[-1] == "type" and isinstance(code, str) and not _is_import_path(code, at):
        raise ConfigError(f"{key} is your own code ({name}), but the --config file has {code!r}. Give the run's file.")
    return code
