"""What the user asked to run, and the folder that it will run in."""

import itertools
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from muster.coordinator.opening import blocking_changes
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

    def experiment(self, display: Display) -> "Experiment":
        config, notices = self.source.load()
        from muster.policy.experiment import Experiment  # this imports torch, which takes seconds

        experiment = Experiment.parse(config)
        for notice in notices:
            display.say(notice)
        return experiment

    def folder(self, config: Json) -> RunFolder:
        path = self.dir or (self.resume and _newest_unfinished(config)) or _new_folder(config["name"])
        return RunFolder(path.expanduser().resolve())


def _newest_unfinished(config: Json) -> Path | None:
    folders = [RunFolder(path.parent) for path in RUNS.glob(f"*/{RunFolder(RUNS).config.name}")]
    for folder in sorted(folders, key=lambda folder: folder.config.stat().st_mtime, reverse=True):
        if folder.journal.exists() and read_json(folder.summary).get("stop_reason") in (
            None,
            "interrupted",
            "failed",
        ):
            stored = read_json(folder.config)
            if stored.get("name") == config["name"] and not blocking_changes(stored, config):
                return folder.path
    return None


def _new_folder(name: str) -> Path:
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
