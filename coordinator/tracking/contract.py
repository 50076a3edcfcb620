"""What a sender is told about its run, and what it needs of a tracker."""

import re
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pydantic import BaseModel

Json = dict[str, Any]

BATCH_ROWS = 100
"""The most rows in one call of `TrackedRun.log`."""


class Assignment(BaseModel):
    keywords: Json
    """The tracker's part of `tracking`."""
    config: Json
    folder: Path
    run: str
    """The run's id, which a resume keeps."""
    axis: str
    """The counter that curves are drawn against: `env_steps`, or `updates` for a policy that collects nothing."""

    @property
    def name(self) -> str:
        """The folder's name. A seed or a trial also has those of the folders above it, as in `pole/seed-0`."""
        names = [self.folder.name]
        for parent in self.folder.parents:
            if not re.fullmatch(r"(seed|trial|final)-\d+", names[0]):
                break
            names.insert(0, parent.name)
        return "/".join(names)


class Point(NamedTuple):
    """A row of `metrics.jsonl`."""

    line: int
    step: int
    seconds: float
    values: dict[str, float]


class TrackedRun(Protocol):
    """A tracker's copy of the run. Making one opens it, or continues it. Any call may block, raise or be killed."""

    address: str
    """Where the user finds it."""
    lines: int
    """How many lines of `metrics.jsonl` it had when it was opened."""

    def log(self, points: list[Point]) -> None: ...

    def finish(self, summary: Json) -> None:
        """Store the summary, and return once the tracker has everything."""
