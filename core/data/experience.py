"""The format of `experience/`, where a run keeps its accepted training steps.

A few large files hold the fragments as collectors sent them, each after a marker and its length. `index.json` says what
the steps are, and how much of each file counts. Bytes beyond that are still being written, or were cut off by a crash.
"""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from muster.core.data.agents import GroupFragments
from muster.core.data.folder import RunFolder, read_json
from muster.core.data.spaces import Spaces
from muster.core.data.versions import Versioned
from muster.core.system.errors import ConfigError, DamagedFile

FORMAT = Versioned("experience", 1)
INDEX = "index.json"

_MARKER = b"\x89MUSTER\n"
_HEADER = struct.Struct("<8sQ")


class Index(BaseModel):
    format_version: int = FORMAT.version
    spaces: Spaces
    """The env's own spaces, before preprocessing."""
    env: dict[str, Any]
    """The config's `env`, with placeholders for code."""
    preprocess: list[dict[str, Any]]
    """The steps of `policy.preprocess` that the observations have been through. `normalize` is never one of them."""
    info_keys: list[str] = Field(default_factory=list)
    """The `info` keys that any stored step may have."""
    sizes: list[Annotated[int, Field(ge=0)]] = Field(default_factory=list)
    """The committed size of each file, in bytes."""
    env_steps: int = 0
    version: int = 0
    """The last batch whose fragments are all stored or known to be lost."""
    of_later_batches: list[str] = Field(default_factory=list)
    """The fragments of batches after `version` that are already stored or known to be lost."""

    @classmethod
    def read(cls, folder: Path) -> "Index":
        path = folder / INDEX
        stored = read_json(path)
        if not path.exists():
            raise DamagedFile(f"{path} is missing.")
        try:
            return cls.model_validate(FORMAT.upgrade(stored, stored.get("format_version"), path))
        except ValidationError as error:
            first = error.errors()[0]
            raise DamagedFile(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None


def file_path(folder: Path, number: int) -> Path:
    return folder / f"{number:05}.steps"


def header_for(fragment: bytes) -> bytes:
    return _HEADER.pack(_MARKER, len(fragment))


def find_store(path: Path) -> tuple[Path, Index]:
    """Open the store of a run folder, or `experience/` itself. Raise an error that says why if it has no steps."""
    run = RunFolder(path)
    folder = path if (path / INDEX).exists() else run.experience
    if not folder.is_dir():
        run.refuse_seeds()
        if not run.config.exists():
            raise ConfigError(f"There is no run in {path}.")
        raise ConfigError(
            f"The run in {path} has kept no steps. Either it has collected none yet, or its experience.max_bytes is 0, "
            "or its policy is one like 'es' or 'iql' that sends no steps, or it was made by a release that kept none."
        )
    index = Index.read(folder)
    if not index.env_steps:
        raise ConfigError(f"The store in {folder} is empty: the run has kept no steps yet.")
    return folder, index


def read_fragments(folder: Path, index: Index) -> Iterator[tuple[GroupFragments | None, int]]:
    """Yield each kept fragment with its size in bytes. None stands for a stretch that is damaged or missing."""
    for number, size in enumerate(index.sizes):
        path = file_path(folder, number)
        try:
            data = path.read_bytes()[:size]
        except FileNotFoundError:
            data = b""
        place = 0
        while 0 <= place < size:
            try:
                marker, length = _HEADER.unpack_from(data, place)
                body = data[place + _HEADER.size : place + _HEADER.size + length] if marker == _MARKER else b""
                fragments = GroupFragments.from_bytes(body, path, has_groups=bool(index.spaces.groups))
            except (struct.error, DamagedFile):
                yield None, 0
                place = data.find(_MARKER, place + 1)
            else:
                yield fragments, length
                place += _HEADER.size + length
