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
from functools import cache
from itertools import islice
from pathlib import Path

from muster.core.config.bundle import MAX_FILES

_IMPORT_PATH = re.compile(r"([A-Za-z_][\w.]*):[\w./-]*")
"""Matches `module:name`, as a config and Gymnasium take it."""
_IMPORTERS = ("import_module", "__import__", "spec_from_file_location")
_MARKS_OF_OTHER_THINGS = ("pyvenv.cfg", "conda-meta", "journal.sqlite", "study.sqlite")
"""What tells a virtual environment, a run's folder and a sweep's."""


class ImportSearch:
    """Collects files of a folder, each with all that it imports from there."""

    def __init__(self, folder: Path, known: Mapping[str, bytes]) -> None:
        self.files = dict(known)
        """Each file's text, by its path from the folder."""
        self._folder = folder
        self._roots = [folder]
        """The folder, and those in it that the code may have put on `sys.path`."""
        self._modules: set[str] = set()
        self._unread: list[str] = []
        self._takes_all = False
        self._names_in = cache(_names_in)

    @property
    def others(self) -> set[str]:
        """The top-level modules that are imported from elsewhere."""
        own = {part for name in self.files for part in name.removesuffix(".py").split("/")}
        return {module.partition(".")[0] for module in self._modules} - own

    def add(self, files: Iterable[str] = (), modules: Iterable[str] = ()) -> None:
        self._unread += files
        for module in modules:
            self._add_module(module)
        while self._unread:
            name = self._unread.pop()
            if name not in self.files:
                with suppress(OSError):  # importing it will say what is wrong
                    self.files[name] = read_source(self._folder / name)
                    self._follow(self._folder / name, self.files[name])

    def _follow(self, file: Path, text: bytes) -> None:
        changes_path = b"sys.path" in text
        if changes_path:
            self._add_root(".", file.parent)
        for node in _nodes(text):
            match node:
                case ast.Import(names):
                    for alias in names:
                        self._add_module(alias.name)
                case ast.ImportFrom(str(module), names, 0):
                    for alias in names:
                        self._add_module(f"{module}.{alias.name}")
                case ast.ImportFrom(module, names, level) if level <= len(file.relative_to(self._folder).parts):
                    for alias in names:
                        self._add_under(file.parents[level - 1], f"{module or ''}.{alias.name}")
                case ast.Call(ast.Name(function) | ast.Attribute(_, function), arguments) if function in _IMPORTERS:
                    self._add_imported(arguments)
                case ast.keyword("entry_point", ast.JoinedStr() | ast.BinOp() as computed):
                    self._add_imported([computed])
                case ast.Constant(str(string)):
                    self._add_named(string, file.parent)
                    if changes_path:
                        self._add_root(string, file.parent)

    def _add_imported(self, arguments: list[ast.expr]) -> None:
        """Add what `import_module` or Gymnasium imports. A computed or relative name may mean any module."""
        match arguments:
            case [ast.Constant(str(module))] if not module.startswith("."):
                self._add_module(module)
            case _ if not self._takes_all:
                self._takes_all = True
                self._add_folder(self._folder)

    def _add_named(self, text: str, beside: Path) -> None:
        """Add what a string names: a module by an import path, or a file, such as a config to derive from."""
        if module := module_named(text):
            self._add_module(module)
        elif text.endswith(".py") and _is_inside(text) and not self._add_file(beside / text):
            self._add_file(beside / Path(text).name)  # the path may start from the working directory

    def _add_root(self, text: str, beside: Path) -> None:
        root = beside / text
        if _is_inside(text) and root not in self._roots and os.access(root, os.F_OK) and _is_source(root):
            self._roots.append(root)
            for module in self._modules:
                self._add_under(root, module)

    def _add_module(self, module: str) -> None:
        is_muster = module.partition(".")[0] == "muster"  # whose checkout may well lie beside a config
        if module not in self._modules and not is_muster:
            self._modules.add(module)
            for root in self._roots:
                self._add_under(root, module)

    def _add_under(self, root: Path, module: str) -> None:
        """Add the files that importing this dotted name from this folder would run."""
        path = root
        for part in filter(None, module.split(".")):
            if part == "*" and path != self._folder:  # `__all__` may name any module of the package
                self._add_folder(path)
            if not {part, f"{part}.py"} & self._names_in(path):  # macOS and Windows would take maze.py for Maze.py
                return
            path /= part
            if not self._add_file(path / "__init__.py") and self._add_file(path.with_suffix(".py")):
                return

    def _add_folder(self, folder: Path) -> None:
        paths = list(islice(walk(folder), MAX_FILES + 1))
        if len(paths) <= MAX_FILES and folder != Path.home().resolve():  # or else it is no one project's folder
            for path in paths:
                if path.suffix == ".py" and path.name.isprintable():
                    self._add_file(path)

    def _add_file(self, path: Path) -> bool:
        is_there = os.access(path, os.R_OK) and path.is_file()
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


def _names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return {path.name for path in folder.iterdir()}
    return set()


def _is_inside(text: str) -> bool:
    return text.isprintable() and not Path(text).anchor and ".." not in text


def _is_source(folder: Path) -> bool:
    is_hidden = folder.name.startswith(".") or folder.name == "__pycache__"
    return not is_hidden and not any(os.access(folder / mark, os.F_OK) for mark in _MARKS_OF_OTHER_THINGS)


def _nodes(source: bytes) -> Iterable[ast.AST]:
    """Return the nodes of a file's syntax tree, or none if it is not valid. Running it reports that."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.walk(ast.parse(source))
    return ()
