"""Appends a run's accepted fragments to `experience/`, each exactly once.

The index is the commit: it is replaced only after the bytes that it counts are on disk. Until then the journal keeps
the lessons that name those fragments, and so clean-up keeps their files.
"""

import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

from muster.commander.ledger import Ledger
from muster.core.config.code import Json
from muster.core.data.agents import GroupFragments
from muster.core.data.experience import INDEX, Index, file_path, header_for
from muster.core.data.file_names import LATE_FILE_SECONDS, task_of
from muster.core.data.folder import RunFolder
from muster.core.data.spaces import Spaces
from muster.core.system.errors import DamagedFile, MusterError
from muster.core.system.files import remove, sync_descriptor, sync_folder, write_whole

FILE_BYTES = 2**25
"""A file takes no further fragment once it has this size, as a reader holds one in memory."""
DISK_RESERVE_BYTES = 2**27
"""What the store leaves free for training, besides room for two more of the run's checkpoints."""


class Unkept(NamedTuple):
    """The accepted fragments that may not be in the store yet, each with its env steps."""

    spaces: Spaces
    version: int
    learned: dict[str, int]
    """The fragments of the batches up to `version`. Those of later batches are `waiting`."""
    waiting: dict[str, int]


class Keeper:
    """Writes the store in `experience/`. A disk error stops the keeping, and never the training."""

    def __init__(self, folder: RunFolder, config: Json, ledger: Ledger, warn: Callable[[str], None]) -> None:
        """Open the run's store if it has one."""
        self._run, self._folder, self._config, self._warn = folder, folder.experience, config, warn
        self._index: Index | None = None
        self._missed_at: dict[str, float] = {}
        self._own_tasks = f"{ledger.incarnations}."
        """How this coordinator's task ids begin. A power cut may have damaged or removed the files of earlier ones."""
        self.version: int | None = 0
        """The version after which the journal must keep lessons. None once nothing more will be kept."""
        try:
            if any(self._folder.glob("*.steps")) or (self._folder / INDEX).exists():
                self._index = Index.read(self._folder)
                self.version = min(max(0, ledger.version), self._index.version)
            if self._index is not None and not self._index.env_steps:
                self._index = None  # the settings that it describes may have changed
        except MusterError as error:
            self._stop(str(error))

    @property
    def env_steps(self) -> int:
        return 0 if self._index is None else self._index.env_steps

    def keep(self, unkept: Unkept) -> None:
        """Append these fragments. The commits that accepted them must be on disk."""
        if not (unkept.learned or unkept.waiting):
            return
        try:
            self._append(self._index or self._begin(unkept.spaces), unkept)
        except OSError as error:
            self._stop(f"Cannot write to {self._folder}: {error.strerror or error}.")
            with suppress(OSError):  # training needs the room
                self._drop_uncounted()

    def _begin(self, spaces: Spaces) -> Index:
        steps = [step for step in self._config["policy"]["preprocess"] if step["type"] != "normalize"]
        self._folder.mkdir(exist_ok=True)
        index = Index(spaces=spaces, env=self._config["env"], preprocess=steps, version=self.version or 0)
        self._commit(index)
        sync_folder(self._run.path)
        return index

    def _append(self, before: Index, unkept: Unkept) -> None:
        index = before.model_copy(update={"sizes": list(before.sizes), "env": self._config["env"]})
        done = set(before.of_later_batches)
        index.info_keys = list(dict.fromkeys([*index.info_keys, *self._config["env"]["info_keys"]]))
        room, limit = self._room(index)
        file: BinaryIO | None = None
        is_complete, is_full = True, False
        self._drop_uncounted()
        try:
            for name, steps in (unkept.learned | unkept.waiting).items():
                if name in done:
                    continue
                if (data := self._read(name, index)) is None:
                    is_complete = False
                    continue
                if data:
                    record = header_for(data) + data
                    room -= len(record)
                    if room < 0:
                        is_complete, is_full = False, True
                        break
                    file = self._file_for(index, file)
                    file.write(record)
                    index.sizes[-1] += len(record)
                    index.env_steps += steps
                done.add(name)
            if file is not None:
                _close_synced(file)
        finally:
            if file is not None:
                file.close()
        if is_complete:
            index.version = unkept.version
            done = done & unkept.waiting.keys()
        index.of_later_batches = sorted(done)
        if index != before:
            sync_folder(self._folder)
            self._commit(index)
        if is_full:
            self._stop(limit)

    def _file_for(self, index: Index, file: BinaryIO | None) -> BinaryIO:
        """Return the open file for the next fragment, starting a new one if the last is full or damaged."""
        last = file_path(self._folder, len(index.sizes) - 1)
        if not index.sizes or index.sizes[-1] >= FILE_BYTES or (file is None and _size(last) != index.sizes[-1]):
            if file is not None:
                _close_synced(file)
            index.sizes.append(0)
            file = None
        return file or file_path(self._folder, len(index.sizes) - 1).open("ab")

    def _read(self, name: str, index: Index) -> bytes | None:
        """Return a fragment's bytes: empty if it is lost, and None if a network disk may still show it."""
        is_old = not task_of(name).startswith(self._own_tasks)
        try:
            data = (self._run.path / name).read_bytes()
            if is_old:
                GroupFragments.from_bytes(data, name, has_groups=bool(index.spaces.groups))
        except FileNotFoundError:
            missed_at = self._missed_at.setdefault(name, time.monotonic())
            return b"" if is_old or time.monotonic() - missed_at > LATE_FILE_SECONDS else None
        except DamagedFile:
            return b""
        return data

    def _room(self, index: Index) -> tuple[int, str]:
        """Return how many bytes may be added, and the warning to give when they are used up."""
        most = self._config["experience"]["max_bytes"]
        reserve = DISK_RESERVE_BYTES + 2 * sum(map(_size, self._run.path.glob("checkpoints/*")))
        return min(
            (
                most - sum(index.sizes) - 2 * _size(self._folder / INDEX),
                f"{self._folder} has reached experience.max_bytes, {most:,}. A resume may raise that.",
            ),
            (shutil.disk_usage(self._folder).free - reserve, f"The disk of {self._folder} is nearly full."),
        )

    def _drop_uncounted(self) -> None:
        """Remove what was appended after the last commit. Those fragments are still in `fragments/`."""
        sizes = self._index.sizes if self._index else []
        last = file_path(self._folder, len(sizes) - 1)
        if sizes and _size(last) > sizes[-1]:
            with last.open("r+b") as file:
                file.truncate(sizes[-1])
        number = len(sizes)
        while (path := file_path(self._folder, number)).exists():
            remove(path)
            number += 1

    def _commit(self, index: Index) -> None:
        write_whole(self._folder / INDEX, index.model_dump_json(indent=2).encode(), durable=True)
        sync_folder(self._folder)
        self._index, self.version = index, index.version

    def _stop(self, cause: str) -> None:
        self.version = None
        self._warn(f"{cause} It keeps its {self.env_steps:,} env steps and takes no more. Training goes on.")


def _close_synced(file: BinaryIO) -> None:
    file.flush()
    sync_descriptor(file.fileno())
    file.close()


def _size(path: Path) -> int:
    """Return a file's size, or 0 if clean-up or a user has removed it."""
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
