"""`env.info_keys`: finds their numbers in an env's `info`."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from muster.core.system.errors import ConfigError

MOST_NAMES = 50


def lookup(info: Mapping[str, Any], key: str) -> Any:
    """Return a key's value in `info`, or None. A dot leads into a nested dict, unless it is part of a key."""
    if key in info or "." not in key:
        return info.get(key)
    for name, inner in info.items():
        if isinstance(inner, Mapping) and key.startswith(prefix := f"{name}."):
            return lookup(inner, key.removeprefix(prefix))
    return None


def names_in(info: Mapping[str, Any]) -> Iterator[str]:
    for name, value in info.items():
        if isinstance(value, Mapping):
            yield from (f"{name}.{inner}" for inner in names_in(value))
        else:
            yield str(name)


def log_numbers(path: Path, step: int, info: Mapping[str, Any]) -> None:
    """Append a line of JSON with the step's number and all that is a single number in its `info`."""
    numbers = {}
    for name in names_in(info):
        with suppress(ConfigError):
            numbers[name] = _number(info, name)
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps([step, {name: value for name, value in numbers.items() if np.isfinite(value)}]), file=file)


class InfoReader:
    """Reads one env's `info`, in the process that steps it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._unseen = keys, set(keys)
        self._names: set[str] = set()

    def numbers(self, info: Mapping[str, Any]) -> list[float]:
        """Return each key's number, or NaN where `info` lacks it."""
        return [_number(info, key) for key in self._keys]

    def __call__(self, info: Mapping[str, Any]) -> tuple[list[float], list[str]]:
        """Return each key's number or NaN, and the new names in `info` for as long as a key has never come."""
        numbers, new = self.numbers(info), []
        if self._unseen:
            self._unseen -= {key for key, number in zip(self._keys, numbers, strict=True) if np.isfinite(number)}
            new = [name for name in islice(names_in(info), MOST_NAMES) if name not in self._names]
            self._names.update(new[: MOST_NAMES - len(self._names)])
        return numbers, new


def _number(info: Mapping[str, Any], key: str) -> float:
    value = lookup(info, key)
    try:
        return np.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        inner = next(names_in(value), None) if isinstance(value, Mapping) else None
        advice = "" if inner is None else f" Name one that it holds, such as '{key}.{inner}'."
        raise ConfigError(f"env.info_keys: info[{key!r}] is {value!r:.80}, not a number.{advice}") from None
