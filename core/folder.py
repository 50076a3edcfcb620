"""Where things are in a run folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from muster.core.errors import ConfigError
from muster.core.files import read_whole, write_whole

EXCHANGE = ("fragments", "snapshots", "checkpoints")


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def summary(self) -> Path:
        return self.path / "summary.json"

    @property
    def status(self) -> Path:
        """The last status that the coordinator wrote down."""
        return self.path / "status.json"

    @property
    def address(self) -> Path:
        """The run's id, and the URL of its latest coordinator."""
        return self.path / "coordinator.json"

    @property
    def journal(self) -> Path:
        return self.path / "journal.sqlite"

    @property
    def best(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def final(self) -> Path:
        return self.path / "final.safetensors"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def of_seed(self, seed: int | str) -> "RunFolder":
        """Where `--seeds` puts one of its runs."""
        return RunFolder(self.path / f"seed-{seed}")

    def refuse_seeds(self) -> None:
        """For where one run is wanted."""
        runs = self.path.glob(str(RunFolder(Path()).of_seed("*").config))
        if not self.config.exists() and (first := min(runs, default=None)):
            raise ConfigError(f"{self.path} holds a run for each of several seeds. Name one, such as {first.parent}.")

    def progress(self) -> int:
        """Grows while the run gets on."""
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def probe(self, incarnation: str) -> Path:
        """A worker that sees this file sees the live folder, and not an older copy of it."""
        return self.path / f".probe-{incarnation}"


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    return dict(json.loads(read_whole(path))) if path.is_file() else {}
