"""What the user asked to run, and the folder that it will run in."""

import itertools
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from muster.core.code import Json
from muster.core.config import ConfigSource
from muster.core.errors import ConfigError
from muster.core.folder import RunFolder, read_json
from muster.core.server import LOOPBACK
from muster.entry.display import Display

if TYPE_CHECKING:
    from muster.policy.experiment import Experiment

RUNS = Path("runs")


@dataclass(frozen=True)
class Request:
    source: ConfigSource
    dir: Path | None = None
    resume: bool = False
    host: str = LOOPBACK
    port: int = 0

    def load(self, display: Display) -> Json:
        config, notices = self.source.load()
        for notice in notices:
            display.say(notice)
        return config

    def experiment(self, display: Display) -> "Experiment":
        config = self.load(display)
        from muster.policy.experiment import Experiment  # this imports torch, which takes seconds

        return Experiment.parse(config)

    def folder(self, experiment: "Experiment") -> RunFolder:
        resumable = (run.path for run in runs_of(experiment, "*") if not has_finished(run)) if self.resume else iter(())
        path = self.dir or next(resumable, None)
        if path is None or not RunFolder(path.expanduser()).journal.exists():
            experiment.check_budget()
        return RunFolder((path or new_folder(experiment.settings.name)).expanduser().resolve())


def runs_of(experiment: "Experiment", pattern: str) -> Iterator[RunFolder]:
    """The folders under `runs/` that match the pattern and that this config could resume, the newest first."""
    folders = [RunFolder(path.parent) for path in RUNS.glob(f"{pattern}/{RunFolder(RUNS).config.name}")]
    for folder in sorted(folders, key=lambda folder: folder.config.stat().st_mtime, reverse=True):
        stored = read_json(folder.config) if folder.journal.exists() else {}
        if stored.get("name") == experiment.settings.name and not experiment.blocking_changes(stored):
            yield folder


def has_finished(folder: RunFolder) -> bool:
    return read_json(folder.summary).get("stop_reason") not in (None, "interrupted", "failed")


def new_folder(name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "_", name)[:50] + time.strftime("-%Y%m%d-%H%M%S")
    for attempt in itertools.count(1):
        path = RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.is_dir():
                raise ConfigError(f"Cannot make the run folder {path}: {error.strerror}. Give --dir.") from None
        else:
            break
    return path
