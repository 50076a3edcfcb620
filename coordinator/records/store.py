"""The coordinator's side of the file exchange: transfers, the best and final policies, and clean-up."""

import re
import threading
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from muster.core.data.file_names import is_durable, task_of
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import FILE_NAME
from muster.core.system.errors import MusterError
from muster.core.system.files import partial_path, remove, replace, sync_descriptor, sync_file, sync_folder, write_whole
from muster.policy.runtime.snapshot import Snapshot

MAX_FILE_BYTES = 16 * 2**30

_OURS = re.compile(rf"{FILE_NAME}(\.partial)?")


class BadTransfer(MusterError):
    """The name or the offsets of a transfer make no sense."""


class Needs(NamedTuple):
    """The files that a run still needs at one moment. All others may be removed."""

    files: set[str]
    tasks: set[str]
    """The tasks that may still be writing files."""
    best: str | None
    newest: str | None
    kept: dict[int, tuple[int, str]]
    """By version: the env steps and the snapshot of each policy that is to be kept."""

    @property
    def snapshots(self) -> set[str]:
        return {name for name in self.files if name.startswith("snapshots/")}

    def includes(self, name: str) -> bool:
        return name in self.files or task_of(name) in self.tasks


class Store:
    def __init__(self, folder: RunFolder) -> None:
        self._root = folder.path
        self._published: dict[Path, str] = {}
        self._partials = threading.Lock()
        """Guards partial uploads. A chunk may race with its own repeat, or with the removal of its file."""

    def path(self, name: str) -> Path:
        if not re.fullmatch(FILE_NAME, name):
            raise BadTransfer(f"{name!r:.100} is not the name of a fragment, a snapshot or a checkpoint.")
        return self._root / name

    def receive(self, name: str, offset: int, size: int, chunk: bytes) -> None:
        """Take one chunk of an upload. The file appears when it is whole, and never changes after that."""
        path = self.path(name)
        partial, is_last = partial_path(path), offset + len(chunk) == size
        with self._partials:
            if path.exists():
                return
            received = partial.stat().st_size if partial.exists() else 0
            if not (0 <= offset <= received and max(received, offset + len(chunk)) <= size <= MAX_FILE_BYTES):
                raise BadTransfer(
                    f"offset={offset} and size={size} do not fit {name}, of which {received} bytes have come. "
                    f"Send its chunks in order, and at most {MAX_FILE_BYTES} bytes in all."
                )
            with partial.open("r+b" if received else "wb") as file:
                file.seek(offset)
                file.write(chunk)
                if is_last and is_durable(name):
                    file.flush()
                    sync_descriptor(file.fileno())
            if is_last:
                replace(partial, path)

    def sync(self, names: Collection[str]) -> set[str]:
        """Flush these files to disk, and return the names of those that exist."""
        synced = set()
        for name in names:
            with suppress(FileNotFoundError):
                sync_file(self._root / name)
                synced.add(name)
        return synced

    def is_published(self, name: str, target: Path) -> bool:
        return self._published.get(target) == name

    def publish(self, name: str, target: Path) -> bool:
        """Check a snapshot and copy it to `target`. Return False if a network disk does not show it yet."""
        try:
            data = self.path(name).read_bytes()
        except FileNotFoundError:
            return False
        Snapshot.from_bytes(data, name)
        target.parent.mkdir(exist_ok=True)
        write_whole(target, data, durable=True)
        sync_folder(target.parent)
        self._published[target] = name
        return True

    def listing(self, subfolders: Collection[str]) -> list[str]:
        names = (f"{folder}/{path.name}" for folder in subfolders for path in (self._root / folder).iterdir())
        return [name for name in names if _OURS.fullmatch(name)]

    def remove(self, names: Collection[str]) -> None:
        for name in names:
            with self._partials, suppress(PermissionError):  # someone still has it open: the next time will do
                remove(self._root / name)
