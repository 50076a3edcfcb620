"""Pins a sweep's config, so that all trials get the one that it began with, however its file is edited meanwhile."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from muster.core.config.code import Json, restore_code, strip_code
from muster.core.config.source import ConfigSource, Loaded, with_changes
from muster.core.system.files import write_whole

_COPY_FOLDER = ".pinned-config"
_COPY = """\
# A config file as it was when its sweep began. It runs as if it were still in its own place.
from muster.core.config.source import imports_from

__file__ = {path!r}
with imports_from({folder!r}):
    exec(compile({text!r}, __file__, "exec"))
"""


@dataclass(frozen=True)
class PinnedSource(ConfigSource):
    """A config with the values that it had when it was pinned. Its file supplies code only."""

    values: Json = field(default_factory=dict)
    original: Path | None = None
    text: bytes = b""
    """What the original file held."""

    @classmethod
    def pin(cls, source: ConfigSource) -> "PinnedSource":
        text = source.path.read_bytes() if source.path else b""
        values = strip_code(replace(source, changes={}).load().config)
        return cls(source.path, source.given, source.changes, values=values, original=source.path, text=text)

    def load(self) -> Loaded:
        code, notices = ConfigSource(self.path, self.given).load()
        return Loaded(with_changes(restore_code(self.values, code), self.changes), notices)

    @contextmanager
    def copied_to(self, sweep_folder: Path) -> Iterator["PinnedSource"]:
        """Pin the file's code too, in a copy that every node can read. It stays only if the original was edited."""
        if self.original is None:
            yield self
            return
        copy = sweep_folder / _COPY_FOLDER / self.original.name
        copy.parent.mkdir(mode=0o700, exist_ok=True)  # a config may hold passwords
        text = _COPY.format(path=str(self.original), folder=str(self.original.parent), text=self.text)
        write_whole(copy, text.encode())
        try:
            yield replace(self, path=copy)
        finally:
            if not self._is_edited():
                shutil.rmtree(copy.parent, ignore_errors=True)

    def lasting(self) -> "PinnedSource":
        """Return this config with a file that outlasts the sweep: the original, unless that was edited."""
        return self if self._is_edited() else replace(self, path=self.original)

    def _is_edited(self) -> bool:
        with suppress(OSError):
            return self.original is not None and self.original.read_bytes() != self.text
        return True
