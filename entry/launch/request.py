"""What the user asked to run, and the folder that it will run in."""

import itertools
import re
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from muster.core.config.code import Json
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder, read_json
from muster.core.http.server import LOOPBACK
from muster.core.system.errors import ConfigError, DamagedFile, MusterError
from muster.entry.terminal.display import Display, print_error

if TYPE_CHECKING:
    from muster.policy.runtime.experiment import Experiment

RUNS = Path("runs")


@dataclass(frozen=True)
class Request:
    source: ConfigSource
    dir: Path | None = None
    resume: bool = False
    host: str = LOOPBACK
    port: int = 0

    def pin(self, display: Display) -> "tuple[Request, Json]":
        """Load the config. Also return a request whose roles all run the code as it is now."""
        source, (config, notices) = self.source.pin()
        for notice in notices:
            display.say(notice)
        return replace(self, source=source), config

    def parse(self, config: Json) -> "Experiment":
        from muster.policy.runtime.experiment import Experiment  # this imports torch, which takes seconds

        with self.source.own_code.imported():
            return Experiment.parse(config)

    def locate(self, experiment: "Experiment") -> tuple["Experiment", RunFolder]:
        """Return the experiment as it will run, and its folder.

        That is the given folder, or on a resume the newest unfinished run of this config, or else a new one.
        """
        if experiment.settings.tracking is not None:
            experiment.settings.tracking.require_extras()
        path = self.dir
        if path is None and self.resume:
            path = next((run.path for run in runs_of(experiment, "*") if not has_finished(run)), None)
        if path is None or not RunFolder(path.expanduser()).journal.exists():
            experiment.check_budget()
        elif self.resume:
            with suppress(MusterError):  # the coordinator says what is wrong with the folder
                experiment = experiment.resuming(_stored_config(RunFolder(path.expanduser())))
        return experiment, RunFolder((path or new_folder(experiment.settings.name)).expanduser().resolve())


def runs_of(experiment: "Experiment", pattern: str) -> Iterator[RunFolder]:
    """Yield the folders under `runs/` that match the pattern and that this config could resume, the newest first."""
    found: dict[RunFolder, float] = {}
    for folder in map(RunFolder, RUNS.glob(pattern)):
        try:
            stored = _stored_config(folder) if folder.journal.exists() else {}
            is_namesake = stored.get("name") == experiment.settings.name
            has_scores = folder.best.exists()
            if is_namesake and not experiment.resuming(stored).blocking_changes(stored, has_scores=has_scores):
                found[folder] = (folder.config if folder.config.exists() else folder.journal).stat().st_mtime
        except (MusterError, OSError) as error:
            print_error(f"Passing over {folder.path}: {error}")
    yield from sorted(found, key=found.__getitem__, reverse=True)


def _stored_config(folder: RunFolder) -> Json:
    """Read `config.json`, or if that is damaged the journal's copy, which is locked while its run lasts."""
    with suppress(DamagedFile):
        config = read_json(folder.config)
        if "name" in config:
            return config
    from muster.coordinator.records.journal import Journal

    if not folder.journal.stat().st_size:  # SQLite would take it for a new one, and remove its log
        raise DamagedFile(f"{folder.journal} is empty.")
    with closing(Journal(folder.journal)) as journal:
        stored = journal.read()
    return stored[0] if stored else {}


def has_finished(folder: RunFolder) -> bool:
    """Return whether the run met a stop condition, by its summary or, if that is damaged, its last status."""
    for path in (folder.summary, folder.status):
        with suppress(DamagedFile):
            return read_json(path).get("stop_reason") not in (None, "interrupted", "failed")
    return False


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
