"""Finds the modules that some code imports from its own folder, by reading it and without running it.

So an import inside a function counts too, and every process comes to the same answer.
"""

import ast
import codecs
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from muster.core.config.bundle import MAX_FILES

_IMPORT_PATH = re.compile(r"([A-Za-z_][\w.]*):[\w./-]*")
"""Matches `module:name`, as a config and Gymnasium take it."""
_COMPUTES_IMPORTS = re.compile(rb"\b(import_module|__import__|spec_from_file_location|sys\.path\.(insert|append))\b")
_MARKS_OF_OTHER_THINGS = ("pyvenv.cfg", "conda-meta", "journal.sqlite", "study.sqlite")
"""What tells a virtual environment, a run's folder and a sweep's."""


class ImportSearch:
    """Collects files of a folder, each with all that it imports from there."""

    def __init__(self, folder: Path, known: Mapping[str, bytes]) -> None:
        self.files = dict(known)
        """Each file's text, by its path from the folder."""
        self._imported: set[str] = set()
        self._folder = folder
        self._unread: list[str] = []
        self._has_taken_all = False

    @property
    def others(self) -> set[str]:
        """The top-level modules that are imported from elsewhere."""
        return self._imported - {name.partition("/")[0].removesuffix(".py") for name in self.files}

    def add(self, files: Iterable[str] = (), modules: Iterable[str] = ()) -> None:
        self._unread += files
        for module in modules:
            self._add_module(module)
        while self._unread:
            name = self._unread.pop()
            if name not in self.files:
                with suppress(OSError):  # importing it will say what is wrong
                    self.files[name] = read_source(self._folder / name)
                    self._follow(name)

    def _follow(self, name: str) -> None:
        for node in _nodes(self.files[name]):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    self._add_module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                package = name.split("/")[: -node.level] if node.level else []
                for alias in node.names:
                    self._add_module(".".join(filter(None, [*package, node.module, alias.name])))
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                self._add_named(node.value, Path(name).parent)
        if _COMPUTES_IMPORTS.search(self.files[name]) and not self._has_taken_all:  # then any module may be meant
            self._has_taken_all = True
            self._add_folder(self._folder)

    def _add_module(self, module: str) -> None:
        """Add the files that importing this dotted name would run."""
        path, parts = self._folder, module.split(".")
        if parts[0] == "muster":  # whose checkout may well lie beside a config
            return
        self._imported.add(parts[0])
        for part in parts:
            if part == "*" and path != self._folder:  # `__all__` may name any module of the package
                self._add_folder(path)
            if not part.isidentifier():
                return
            path /= part
            if not self._add_file(path / "__init__.py") and self._add_file(path.with_suffix(".py")):
                return

    def _add_named(self, text: str, beside: Path) -> None:
        """Add what a string names: a module by an import path, or a file, such as a config to derive from."""
        if module := module_named(text):
            self._add_module(module)
        elif text.endswith(".py") and not Path(text).anchor and ".." not in text and text.isprintable():
            self._add_file(self._folder / beside / text)

    def _add_folder(self, folder: Path) -> None:
        paths = list(islice(walk(folder), MAX_FILES + 1))
        if len(paths) <= MAX_FILES and folder != Path.home():  # or else it is no one project's folder
            for path in paths:
                if path.suffix == ".py" and path.name.isprintable():
                    self._add_file(path)

    def _add_file(self, path: Path) -> bool:
        is_there = os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long
        if is_there:
            self._unread.append(path.relative_to(self._folder).as_posix())
        return is_there


def module_named(text: str) -> str | None:
    """Return the module of an import path, or None for any other text."""
    match = _IMPORT_PATH.fullmatch(text)
    return match[1] if match else None


def read_source(path: Path) -> bytes:
    """Read a Python file without a BOM and with LF line ends, which makes no difference to Python."""
    return path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def walk(folder: Path) -> Iterator[Path]:
    """Yield the files under a folder, without hidden ones, caches, virtual environments and run folders."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if _is_source(Path(parent, name)))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


def _is_source(folder: Path) -> bool:
    is_hidden = folder.name.startswith(".") or folder.name == "__pycache__"
    return not is_hidden and not any(os.access(folder / mark, os.F_OK) for mark in _MARKS_OF_OTHER_THINGS)


def _nodes(source: bytes) -> Iterable[ast.AST]:
    """Return the nodes of a file's syntax tree, or none if it is not valid. Running it reports that."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.walk(ast.parse(source))
    return ()
