"""A DI-engine config as dotted keys, each of which has to be accounted for."""

import difflib
import math
from collections import defaultdict
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from muster.core.config.code import Json
from muster.core.system.errors import ConfigError


class Keys:
    """The keys of a DI-engine config. Each must be taken, ignored, refused, or held to a supported value."""

    def __init__(self, config: Json) -> None:
        self._left = dict(_flatten(config, ""))
        self._known: list[str] = []
        self._ignored: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._problems: list[str] = []
        self.remarks: list[str] = []

    def take(self, key: str, default: Any = None) -> Any:
        self._known.append(key)
        return self._left.pop(key, default)

    def count(self, key: str, default: int | None = None, lowest: int = 1) -> int:
        value = self.take(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not lowest <= value < math.inf or value % 1:
            raise ConfigError(f"{_spelt(key)}: must be a whole number from {lowest} up, not {value!r}.")
        return int(value)

    def ignore(self, reason: str | None, *patterns: str) -> None:
        """Drop the matching keys and list them in the notice, unless `reason` is None. A section is listed once."""
        for pattern in patterns:
            for key in [key for key in self._left if fnmatchcase(key, pattern)]:
                del self._left[key]
                if reason is not None:
                    self._ignored[reason][_spelt(pattern[:-2] if pattern.endswith(".*") else key)] = None

    def require(self, only_values: Json) -> None:
        for key, only in only_values.items():
            self.choice(key, only)

    def refuse(self, reason: str, *patterns: str) -> None:
        """Refuse the matching keys if they turn on a feature that Muster lacks. A section is named once."""
        for pattern in patterns:
            found = {key: self._left.pop(key) for key in list(self._left) if fnmatchcase(key, pattern)}
            if any(value not in (None, "", False) for value in found.values()):
                self._problems.append(f"{_spelt(pattern.removesuffix('.*'))}: {reason}.")

    def number(self, key: str, default: float | None = None) -> float:
        value = self.take(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ConfigError(f"{_spelt(key)}: must be a number, not {value!r}.")
        return value

    def choice(self, key: str, default: Any, *others: Any) -> Any:
        if (value := self.take(key, default)) not in (default, *others):
            listing = ", ".join(map(repr, (default, *others)))
            self._problems.append(f"{_spelt(key)}: Muster has nothing like {value!r}, only {listing}.")
            return default
        return value

    def has(self, pattern: str) -> bool:
        return any(fnmatchcase(key, pattern) for key in self._left)

    def close(self) -> list[str]:
        """Return the notice, if there is one. Raise if any key is left over or has an unsupported value."""
        for key in self._left:
            close = difflib.get_close_matches(key, self._known, n=1, cutoff=0.85)
            hint = f"Did you mean {_spelt(close[0])}?" if close else "Remove it if the run does not need it."
            self._problems.append(f"{_spelt(key)}: Muster cannot translate this key. {hint}")
        if self._problems:
            raise ConfigError("\n".join(self._problems))
        lines = [f"  {', '.join(keys)}: {reason}" for reason, keys in self._ignored.items()]
        lines = [*self.remarks, *(["These keys have no effect in Muster:", *lines] if lines else [])]
        return ["This is a DI-engine config. " + "\n".join(lines)] if lines else []


def _flatten(section: Json, at: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{at}{key}.")
        else:
            yield f"{at}{key}", value


def _spelt(key: str) -> str:
    """Return a key as the user's file spells it."""
    section, _, rest = key.partition(".")
    return f"{section}_config.{rest}" if section in ("create", "system") else key
