"""Pins a sweep's config, so that all trials get the one that it began with, however its file is edited meanwhile."""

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

    @classmethod
    def with_values_of(cls, source: ConfigSource) -> "PinnedSource":
        values = strip_code(replace(source, changes={}).load().config)
        return cls(source.path, source.given, source.changes, source.code, values)

    def load(self) -> Loaded:
        code, notices = ConfigSource(self.path, self.given, code=self.code).load()
        return Loaded(with_changes(restore_code(self.values, code), self.changes), notices)

    def lasting(self, sweep_folder: Path) -> "PinnedSource":
        """Return this config with a file that outlasts the sweep: the original, or a copy if that was edited."""
        if self.path is None or self.path.name not in self.own_code.edited():
            return self
        copy = sweep_folder / _COPY_FOLDER / self.path.name
        copy.parent.mkdir(mode=0o700, exist_ok=True)  # a config may hold passwords
        text = self.own_code.files[self.path.name]
        write_whole(copy, _COPY.format(path=str(self.path), folder=str(self.path.parent), text=text).encode())
        return replace(self, path=copy)
