"""Names a config's fixed opponents, alike in every process."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from muster.core.config.code import is_import_path
from muster.core.config.league import LATEST, RANDOM
from muster.core.data.file_names import file_name


class FixedOpponent(NamedTuple):
    key: str
    """The opponent's dotted key in the config."""
    given: Any

    @property
    def is_snapshot(self) -> bool:
        return isinstance(self.given, str) and self.given != RANDOM and not is_import_path(self.given)

    @property
    def copy(self) -> str:
        """The name of a snapshot's copy in the run folder, which collectors read and which never changes."""
        return file_name("snapshots", "0.0", f"opponent-{hashlib.sha256(self.given.encode()).hexdigest()[:12]}")


def member_name(version: int) -> str:
    return f"v{version}"


def name_opponents(given: Sequence[Any], key: str) -> dict[str, FixedOpponent]:
    """Name each opponent after its function or file, with a number added if the name is taken."""
    named: dict[str, FixedOpponent] = {}
    for index, each in enumerate(given):
        opponent = FixedOpponent(f"{key}.{index}" if key.endswith("opponents") else key, each)
        if isinstance(each, str):
            label = PurePath(each).name.removesuffix(".safetensors") if opponent.is_snapshot else each.split(":")[-1]
        else:
            label = getattr(getattr(each, "func", each), "__name__", type(each).__name__)
        name = re.sub(r"[^\w.-]+", "", label)[:50] or "opponent"
        named[f"{name}#{index}" if name in named or re.fullmatch(rf"{LATEST}|v\d+", name) else name] = opponent
    return named
