"""A config file and what lies beside it, as bytes with one hash. That is how code gets to another machine."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from muster.core.system.errors import ConfigError

MAX_FILES = 10_000
MAX_FILE_BYTES = 10 * 2**20
MAX_BYTES = 100 * 2**20
MAX_PACKED_BYTES = 3 * MAX_BYTES // 2
"""Room for `MAX_BYTES` in base 64, with the files' names."""

AnyBundle = TypeVar("AnyBundle", bound="Bundle")


def _inside(name: str) -> str:
    path = Path(name)
    if path.anchor or ".." in path.parts or not path.parts or "\0" in name:
        raise ValueError(f"{name!r:.100} is not a path inside the config's folder")
    return name


Name = Annotated[str, AfterValidator(_inside)]
"""A file's path from the config's folder."""


class Manifest(BaseModel):
    """A bundle's hashes, which are sent and stored in its place."""

    sha256: str
    config: Name | None
    files: dict[Name, str]
    """Each file's SHA-256."""

    def changes_from(self, other: "Manifest") -> dict[str, str]:
        """Return each file of both that differs, with the text "OURS, not THEIRS". The config may be renamed."""
        theirs = dict(other.files)
        if self.config and other.config in theirs:
            theirs[self.config] = theirs[other.config]
        changed = (name for name, digest in self.files.items() if theirs.get(name, digest) != digest)
        return {name: f"{self.files[name][:12]}, not {theirs[name][:12]}" for name in changed}


class Bundle(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_bytes="base64", val_json_bytes="base64")

    config: Name | None = None
    """The config's file. None for a config that was given as a dict."""
    files: dict[Name, bytes] = Field(default_factory=dict, repr=False)

    @property
    def manifest(self) -> Manifest:
        """The hash of each file, and one of the whole: of those hashes, the names, and which file is the config."""
        files = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(self.files.items())}
        whole = hashlib.sha256(json.dumps([self.config, files]).encode()).hexdigest()
        return Manifest(sha256=whole, config=self.config, files=files)

    @property
    def is_within_limits(self) -> bool:
        sizes = [len(data) for data in self.files.values()]
        return len(sizes) <= MAX_FILES and sum(sizes) <= MAX_BYTES and max(sizes, default=0) <= MAX_FILE_BYTES

    @classmethod
    def verified(cls: type[AnyBundle], packed: bytes, sha256: str, name: str) -> AnyBundle:
        """Parse a bundle's JSON, and refuse it unless it has this hash. `name` says in an error where it came from."""
        try:
            bundle = cls.model_validate_json(packed)
        except ValidationError as error:
            raise ConfigError(f"{name} is refused, and none of it was run: {error.errors()[0]['msg']}.") from None
        if bundle.manifest.sha256 != sha256:
            raise ConfigError(f"{name} does not have the hash {sha256}, so none of it was run.")
        return bundle

    def unpack(self, folder: Path) -> Path:
        """Write the files into an empty folder, and return the config's path."""
        try:
            for name, data in self.files.items():
                path = folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch(0o700, exist_ok=False)  # it may be a program, or another file's name where case is ignored
                path.write_bytes(data)
        except OSError as error:
            raise ConfigError(f"Cannot write {error.filename}, from the config's folder: {error.strerror}.") from None
        return folder / str(self.config)
