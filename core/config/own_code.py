"""The user's own code as it was when a run began: the config's file, and the modules that it imports from beside it.

A launcher reads it once, and hands it to each process that it starts. These import it from memory, so neither an
edit during the run nor a stale `.pyc` file reaches them. Each module's `__file__` stays the original's.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

from pydantic import Field

from muster.core.config.bundle import Bundle
from muster.core.config.code import Json, secrets_in
from muster.core.config.imports import ImportSearch, module_named, read_source
from muster.core.config.origin import Origin
from muster.core.system.errors import ConfigError
from muster.core.system.files import partial_path, replace
from muster.core.system.memory_imports import importing

_FOR_GOOD = ExitStack()
_RUNS_FILES = re.compile(rb"run_path|spec_from_file_location|(?<![\w.])exec\(|subprocess")
"""Matches the ways to run a file by its path, which read it from the disk."""


class OwnCode(Bundle):
    folder: Path = Field(default_factory=Path, exclude=True)
    others: frozenset[str] = frozenset()
    """The top-level modules that it imports from elsewhere."""
    origin: Origin = Origin()

    @classmethod
    def read(cls, config: Path | None) -> "OwnCode":
        """Read a config file's code. For a dict, read the running script's, or what a notebook has imported."""
        if config is not None:
            return cls(folder=config.parent, config=config.name).with_more(files=[config.name])
        main = sys.modules["__main__"]
        script = Path(getattr(main, "__file__", "")).resolve()
        if script.is_file() and getattr(main, "__spec__", None) is None:  # under -m, imports start from here
            return cls(folder=script.parent).with_more(files=[script.name])
        beside = {path.stem for path in Path.cwd().glob("*")}
        imported = [name for name in list(sys.modules) if name.partition(".")[0] in beside]
        return cls(folder=Path.cwd()).with_more(modules=imported)

    def with_named(self, config: Any) -> "OwnCode":
        """Return this code with the modules that a loaded config names, as it may have computed their names."""
        return self.with_more(modules=_modules_in(config))

    def with_more(self, files: Iterable[str] = (), modules: Iterable[str] = ()) -> "OwnCode":
        """Return this code with those of these files and modules that are in its folder, and all that they import."""
        search = ImportSearch(self.folder, self.files)
        search.add(files, modules)
        return self.model_copy(update={"files": search.files, "others": self.others | search.others})

    def with_origin(self, config: Json) -> "OwnCode":
        origin = Origin.of(self.folder, self.config, self.files, list(secrets_in(config)))
        return self.model_copy(update={"origin": origin})

    @property
    def bundle(self) -> Bundle:
        """The files alone, without where they came from."""
        return Bundle(config=self.config, files=self.files)

    def edited(self) -> list[str]:
        """Return the files that are now different on the disk, or gone."""
        changed = []
        for name, text in self.files.items():
            path = self.folder / name
            if not os.access(path, os.R_OK) or read_source(path) != text:
                changed.append(name)
        return changed

    def moved_to(self, folder: Path) -> "OwnCode":
        return self.model_copy(update={"folder": folder})

    def imported(self) -> AbstractContextManager[None]:
        """Return a block in which Python imports these files from memory. Raise if an edit would get in anyway."""
        runners = b"".join(filter(_RUNS_FILES.search, self.files.values()))
        for name in self.edited() if runners else ():
            if name != self.config and re.search(rb"""["'/]%b["']""" % re.escape(Path(name).name.encode()), runners):
                raise ConfigError(
                    f"{self.folder / name} has been edited since the run began, and your code runs it by its path, "
                    "which would mix two versions. Continue with --resume, which takes the edit."
                )
        return importing(self.folder, self.files)

    def import_for_good(self) -> None:
        """Import these files from memory from now on, in a process that serves one run only."""
        _FOR_GOOD.enter_context(self.imported())

    def save(self, path: Path) -> None:
        """Write this code to a file that only its owner can read, as a config may hold passwords."""
        partial = partial_path(path)
        partial.touch(mode=0o600)
        partial.write_text(self.model_dump_json(), "utf-8")
        replace(partial, path)


def _modules_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from filter(None, [module_named(value)])
    elif type(value) in (dict, list, tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _modules_in(item)
