"""Carries a config file and what lies beside it to a machine that shares no disk with this one."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from muster.core.data.folder import RunFolder
from muster.core.system.errors import ConfigError

MAX_FILES = 10_000
MAX_FILE_BYTES = 10 * 2**20
MAX_BYTES = 100 * 2**20

_MARKS_OF_OTHER_THINGS = ("pyvenv.cfg", "conda-meta", RunFolder(Path()).journal.name)


@dataclass(frozen=True)
class Bundle:
    files: dict[str, bytes]
    """Each file's contents, by its path from the config's folder."""
    too_large: list[str]

    @classmethod
    def around(cls, config: Path) -> "Bundle":
        """Pack the config's folder, without hidden files, virtual environments and run folders."""
        sizes: dict[str, int] = {}
        too_large, total = [], 0
        try:
            for path in _walk(config):
                name, size = path.relative_to(config.parent).as_posix(), path.stat().st_size
                if size > MAX_FILE_BYTES:
                    too_large.append(name)
                    continue
                sizes[name], total = size, total + size
                if len(sizes) > MAX_FILES or total > MAX_BYTES:
                    raise ConfigError(
                        f"The config's folder is sent to every node, but {config.parent} holds more than "
                        f"{MAX_FILES:,} files or {MAX_BYTES >> 20} MB. Move the config and its code to a new folder."
                    )
            return cls({name: (config.parent / name).read_bytes() for name in sizes}, too_large)
        except OSError as error:
            raise ConfigError(f"Cannot send {error.filename}, which is beside the config: {error.strerror}.") from None

    def unpack(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)


def _walk(config: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(config.parent):
        folders[:] = [name for name in folders if _is_source(Path(parent, name))]
        for path in (Path(parent, name) for name in names):
            if path == config or (path.is_file() and not path.name.startswith(".")):
                yield path


def _is_source(folder: Path) -> bool:
    is_hidden = folder.name.startswith(".") or folder.name == "__pycache__"
    return not is_hidden and not any((folder / mark).exists() for mark in _MARKS_OF_OTHER_THINGS)
