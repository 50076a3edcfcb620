"""One version of a policy, as the single file that collectors, evaluation and users all load."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from muster.core.config.code import Json
from muster.core.data.archive import Arrays, Format
from muster.core.data.folder import RunFolder
from muster.core.data.opponents import FixedOpponent
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError, MusterError
from muster.core.system.files import read_whole

_FORMAT = Format(
    "snapshot", 2, upgrades={1: lambda tree: tree | {"config": json.dumps(tree["config"]), "provenance": "{}"}}
)


@dataclass(frozen=True)
class Snapshot:
    version: int
    env_steps: int
    """Env steps learned from."""
    config: Json
    spaces: Spaces
    """The env's spaces, before preprocessing."""
    state: dict[str, Arrays]
    """The arrays of every declared component of the shared state."""
    provenance: Json = field(default_factory=dict)
    """The fields of a `Provenance`: the versions and the hash of the code that made it. Empty in older files."""

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for arrays in self.state.values() for array in arrays.values())

    def of_group(self, name: str) -> "Snapshot":
        """Return the snapshot of one group alone. In the whole, its components are named `GROUP/NAME`."""
        if name not in self.spaces.groups:
            has = f"Its groups are {', '.join(self.spaces.groups)}" if self.spaces.groups else "It has one agent"
            raise ConfigError(f"The policy has no group {name!r}. {has}.")
        state = {key.partition("/")[2]: arrays for key, arrays in self.state.items() if key.startswith(f"{name}/")}
        return replace(self, spaces=self.spaces.groups[name].spaces, state=state)

    def to_bytes(self) -> bytes:
        """Return the file. The settings go in as text: as a tree, they would take most of a small snapshot's time."""
        texts = {"config": json.dumps(self.config), "provenance": json.dumps(self.provenance)}
        return _FORMAT.dump(vars(self) | texts | {"spaces": self.spaces.model_dump_json()})

    @classmethod
    def from_bytes(cls, data: bytes, name: object = "the snapshot") -> "Snapshot":
        tree = _FORMAT.load(data, name)
        tree |= {name: json.loads(tree[name]) for name in ("config", "provenance")}
        return cls(spaces=Spaces.model_validate_json(tree.pop("spaces")), **tree)

    @classmethod
    def read(cls, path: Path) -> "Snapshot":
        """Read a file, or a run folder's best policy, or without evaluations its final one."""
        folder = RunFolder(path)
        for candidate in (folder.best, folder.final) if path.is_dir() else (path,):
            if candidate.is_file():
                return cls.from_bytes(read_whole(candidate), candidate)
        folder.refuse_seeds()
        if folder.journal.exists():
            raise ConfigError(f"The run in {path} has no policy until it is evaluated or ends. Wait, or --resume it.")
        raise ConfigError(f"There is no policy at {path}. Give a .safetensors file, or a run folder with one.")


def read_snapshot(read: Callable[[str], bytes], name: str) -> Snapshot:
    """Read a snapshot of a run by its name, with a worker's function for the run's files."""
    return Snapshot.from_bytes(read(name), name)


def read_opponent(opponent: FixedOpponent, folder: RunFolder | None) -> Snapshot:
    """Read a fixed opponent. A run uses the copy in its `folder`, whatever has become of the original."""
    if folder is not None:
        with suppress(MusterError):
            return Snapshot.read(folder.path / opponent.copy)
    try:
        return Snapshot.read(Path(opponent.given).expanduser())
    except MusterError as error:
        raise ConfigError(f"{opponent.key}: {error} An opponent may also be 'random', or a function.") from None
