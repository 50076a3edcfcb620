"""A simulated power cut, for Linux: files lose whatever was not synced, while every removal and rename stands."""

import os
import random
from contextlib import suppress
from pathlib import Path

_JOURNAL = ("journal.sqlite", "journal.sqlite-wal")
_real_fsync = os.fsync


class Disk:
    def __init__(self, folder: Path, notes: Path) -> None:
        """Every process that writes to the run `folder` must use `fsync` as `os.fsync`. They share `notes`."""
        self.folder, self.notes = folder.resolve(), notes
        notes.mkdir(exist_ok=True)

    def fsync(self, descriptor: int) -> None:
        path = Path(f"/proc/self/fd/{descriptor}")
        name = path.readlink()
        if name.name in _JOURNAL:
            self._note_journal()
        elif name.is_relative_to(self.folder) and path.is_file():
            inode = path.stat().st_ino
            with suppress(FileExistsError, FileNotFoundError):  # so that no other file gets this inode
                (self.notes / f"{inode}.link").hardlink_to(name)
            self._note(str(inode), path.read_bytes())
        _real_fsync(descriptor)

    def cut(self, chance: random.Random) -> None:
        """Once every process is dead. What was not synced is missing or empty, or by chance has reached the disk."""
        for path in sorted(self.folder.rglob("*")):
            if path.is_file() and path.name not in _JOURNAL and chance.random() < 0.8:
                synced = self.notes / str(path.stat().st_ino)
                if synced.exists() or chance.random() < 0.5:
                    path.write_bytes(synced.read_bytes() if synced.exists() else b"")
                else:
                    path.unlink()
        both = (self.notes / "journal").read_bytes()
        size = int.from_bytes(both[:8], "big")
        for name, data in zip(_JOURNAL, (both[8 : 8 + size], both[8 + size :]), strict=True):
            (self.folder / name).write_bytes(data)

    def _note_journal(self) -> None:
        """SQLite's own syncs are not seen, so the journal goes back at least as far as it could."""
        main, log = (self.folder / name for name in _JOURNAL)
        # Reading it through a descriptor of our own would release this process's lock on it when that is closed.
        descriptor = next(int(fd.name) for fd in Path("/proc/self/fd").iterdir() if fd.resolve() == main)
        while True:
            before, logged = _read(descriptor), log.read_bytes()
            if _read(descriptor) == before:
                return self._note("journal", len(before).to_bytes(8, "big") + before + logged)

    def _note(self, name: str, data: bytes) -> None:
        partial = self.notes / f"{name}.{os.getpid()}"
        partial.write_bytes(data)
        partial.replace(self.notes / name)


def _read(descriptor: int) -> bytes:
    return os.pread(descriptor, os.fstat(descriptor).st_size, 0)
