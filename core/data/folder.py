"""Where things are in a run folder."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from muster.core.system.errors import ConfigError, DamagedFile
from muster.core.system.files import read_whole, write_whole

EXCHANGE = ("fragments", "snapshots", "checkpoints")

Record = TypeVar("Record", bound=BaseModel)


class Address(BaseModel):
    """What `coordinator.json` holds. A serial run has no URL."""

    run: str
    host: str
    url: str | None = None
    url_from_outside: str | None = None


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
    def league(self) -> Path:
        return self.path / "league.json"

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
    def experience(self) -> Path:
        return self.path / "experience"

    def policy_at(self, env_steps: int) -> Path:
        return self.path / "policies" / f"{env_steps}.safetensors"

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

    def make(self) -> None:
        """Create it, and see that a run can write wherever it will."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Cannot make the run folder {self.path}: {error.strerror}.") from None
        inside = (self.journal, self.metrics, self.tensorboard, self.logs, *(self.path / name for name in EXCHANGE))
        for path in (self.path, *inside, *self.logs.glob("*.log")):
            if os.access(path, os.F_OK) and not os.access(path, os.R_OK | os.W_OK):
                raise ConfigError(
                    f"Cannot write to {path}: it is read-only. Make it writable, or choose another --dir."
                )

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
    try:
        value = json.loads(data := read_whole(path))
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise DamagedFile(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise DamagedFile(f"{path} is damaged: {f'it is not JSON ({error})' if data else 'it is empty'}.") from None
    if not isinstance(value, dict):
        raise DamagedFile(f"{path} is damaged: it holds {json.dumps(value):.40}, where an object belongs.")
    return value


def read_record(path: Path, kind: type[Record]) -> Record:
    """For a file that the coordinator writes anew whenever it starts."""
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}" if path.exists() else "missing"
        cause = f"{path} is {fault}."
    except DamagedFile as error:
        cause = str(error)
    raise DamagedFile(f"{cause} Continuing the run with --resume writes it again.")
