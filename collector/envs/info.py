"""`env.info_keys`: finds their numbers in an env's `info`, averages them, and warns of a key that never comes."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from muster.core.data.archive import Array
from muster.core.system.errors import ConfigError
from muster.core.protocol.messages import Tallies
from muster.worker.service import Desk
from muster.core.data.spaces import MASK

_MOST_NAMES = 50
_PATIENCE_STEPS = 10_000
"""A key may come only with an episode's last step, so it is waited for until one ends, or for this long."""


def lookup(info: Mapping[str, Any], key: str) -> Any:
    """None where absent. A dot leads into a nested dict, unless it is part of a key."""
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


class InfoReader:
    """Reads one env's `info`, in the process that steps it."""

    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._unseen = keys, set(keys)
        self._names: set[str] = set()

    def __call__(self, info: Mapping[str, Any]) -> tuple[list[float], list[str]]:
        """Each key's number or NaN. And while a key has yet to come, the names in `info` that are new."""
        numbers, new = [_number(info, key) for key in self._keys], []
        if self._unseen:
            self._unseen -= {key for key, number in zip(self._keys, numbers, strict=True) if np.isfinite(number)}
            new = [name for name in islice(names_in(info), _MOST_NAMES) if name not in self._names]
            self._names.update(new[: _MOST_NAMES - len(self._names)])
        return numbers, new


def _number(info: Mapping[str, Any], key: str) -> float:
    value = lookup(info, key)
    try:
        return np.nan if value is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        inner = next(names_in(value), None) if isinstance(value, Mapping) else None
        advice = "" if inner is None else f" Name one that it holds, such as '{key}.{inner}'."
        raise ConfigError(f"env.info_keys: info[{key!r}] is {value!r:.80}, not a number.{advice}") from None


class InfoWarnings:
    """Watches the steps of a set of envs for what `info` lacks, or holds in vain."""

    def __init__(self, keys: Sequence[str], desk: Desk) -> None:
        self._keys, self._desk = keys, desk
        self._unseen = dict(enumerate(keys))
        self._names: set[str] = set()
        self._steps, self._has_warned = 0, False

    def note_names(self, names: set[str], *, has_mask: bool) -> None:
        if MASK in names - self._names and not has_mask:
            self._desk.warn(
                f"The env gives an {MASK} in the info of a step, but none in that of its first reset. So the mask is "
                "not used, and illegal actions may be taken. Give it from the reset on, or in the observation.",
                topic=MASK,
            )
        self._names.update(sorted(names)[: 2 * _MOST_NAMES - len(self._names)], names & {MASK})

    def note_numbers(self, numbers: Array, *, has_ended: bool) -> None:
        """`numbers` is [steps, keys]."""
        for column in np.flatnonzero(np.isinf(numbers).any(axis=0)).tolist() if np.isinf(numbers).any() else ():
            key = self._keys[column]
            self._desk.warn(f"env.info_keys: {key!r} was infinite, and its means leave that out.", topic=f"inf/{key}")
        self._steps += len(numbers)
        for column in [column for column in self._unseen if np.isfinite(numbers[:, column]).any()]:
            self._desk.withdraw(f"info/{self._unseen.pop(column)}")
        if not self._has_warned and (has_ended or self._steps >= _PATIENCE_STEPS):
            self._has_warned = True
            names = f"The keys there were: {', '.join(sorted(self._names))}." if self._names else "It was empty."
            for key in self._unseen.values():
                self._desk.warn(
                    f"env.info_keys: no step's info has had a number for {key!r}. {names}", topic=f"info/{key}"
                )


class InfoMeans:
    """The numbers of some episodes, one row each, until they are tallied."""

    def __init__(self, keys: Sequence[str], rows: int) -> None:
        self._keys = keys
        self._sums, self._counts, self._last = np.zeros((3, rows, len(keys)))
        self._last[:] = np.nan

    def clear(self, rows: Array | int) -> None:
        if self._keys:
            self._sums[rows], self._counts[rows], self._last[rows] = 0, 0, np.nan

    def add(self, rows: Array, numbers: Array) -> None:
        if self._keys:
            is_given = np.isfinite(numbers)
            self._sums[rows] += np.where(is_given, numbers, 0)
            self._counts[rows] += is_given
            self._last[rows] = np.where(is_given, numbers, self._last[rows])

    def finals(self, rows: Array | slice) -> Iterator[tuple[str, Array]]:
        """For each key, the last value in each of these episodes that had one."""
        for key, values in zip(self._keys, self._last[rows].T, strict=True):
            yield key, values[np.isfinite(values)]

    def tallies(self, prefix: str) -> Tallies:
        """Over all rows."""
        totals = zip(self._keys, self._sums.sum(axis=0).tolist(), self._counts.sum(axis=0).tolist(), strict=True)
        tallies = {f"{prefix}info/{key}": (total, int(count)) for key, total, count in totals}
        return tallies | {
            f"{prefix}final/{key}": (float(last.sum()), len(last)) for key, last in self.finals(slice(None))
        }
