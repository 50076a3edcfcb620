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


@dataclass(unsafe_hash=True)
class RunFolder:
    path: Path

    def __post_init__(self) -> None:
        path = self.path
        self.config = path / "config.json"
        self.metrics = path / "metrics.jsonl"
        self.summary = path / "summary.json"
        self.status = path / "status.json"
        """The last status that the coordinator wrote down."""
        self.provenance = path / "provenance.json"
        self.league = path / "league.json"
        self.address = path / "coordinator.json"
        """The run's id, and the URL of its latest coordinator."""
        self.journal = path / "journal.sqlite"
        self.best = path / "best.safetensors"
        self.final = path / "final.safetensors"
        self.experience = path / "experience"
        self.logs = path / "logs"
        self.tensorboard = path / "tensorboard"

    def policy_at(self, env_steps: int) -> Path:
        return self.path / "policies" / f"{env_steps}.safetensors"

    def code_copy(self, sha256: str) -> Path:
        """Return where a Slurm job keeps the user's code, as it was when the job was submitted."""
        return self.path / f".code-{sha256[:16]}.json"

    def of_seed(self, seed: int | str) -> "RunFolder":
        """Return the folder where `--seeds` puts this seed's run."""
        return RunFolder(self.path / f"seed-{seed}")

    def refuse_seeds(self) -> None:
        """Raise if this folder holds a run for each of several seeds, and not a single run."""
        runs = self.path.glob(str(RunFolder(Path()).of_seed("*").config))
        if not self.config.exists() and (first := min(runs, default=None)):
            raise ConfigError(f"{self.path} holds a run for each of several seeds. Name one, such as {first.parent}.")

    def make(self) -> None:
        """Create the folder, and check that every place that a run writes to is writable."""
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
        """Return a number that grows while training makes progress."""
        return self.metrics.stat().st_size if self.metrics.exists() else 0

    def probe(self, incarnation: str) -> Path:
        """Return the path of a marker file. A worker that sees it sees the live folder, and not an older copy."""
        return self.path / f".probe-{incarnation}"


def write_json(path: Path, value: Any) -> None:
    write_whole(path, (json.dumps(value, indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if there is no such file."""
    try:
        data = read_whole(path)
        value = json.loads(data)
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
    """Read and validate a JSON file that the coordinator writes anew whenever it starts."""
    try:
        return kind.model_validate(read_json(path))
    except ValidationError as error:
        first = error.errors()[0]
        fault = f"damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}" if path.exists() else "missing"
        cause = f"{path} is {fault}."
    except DamagedFile as error:
        cause = str(error)
    raise DamagedFile(f"{cause} Continuing the run with --resume writes it again.")
