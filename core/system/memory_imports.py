"""Has Python import chosen files from memory, whatever has become of them on the disk."""

import linecache
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from io import StringIO
from pathlib import Path
from types import CodeType

_earlier_files: set[Path] = set()
_earlier_modules: set[str] = set()
"""The files that any `importing` block has had, and the names under which they may have been imported."""


class _Loader(SourceFileLoader):
    def __init__(self, module: str, path: Path, text: bytes) -> None:
        super().__init__(module, str(path))
        self.text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _Finder:
    """Gives a module the text from memory, if it is one of these files."""

    def __init__(self, folder: Path, files: Mapping[str, bytes]) -> None:
        self.texts = {folder / name: text for name, text in files.items()}
        self.modules = {name.removesuffix(".py").removesuffix("/__init__").replace("/", ".") for name in files}
        self._folder = folder
        self._words = {word for module in self.modules for word in module.split(".")}
        self._orders_path = any(b"sys.path.insert" in text for text in files.values())

    def find_spec(self, module: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if module.rpartition(".")[2] not in self._words:
            return None
        found, places = PathFinder.find_spec(module, path), self._places(module)
        if found is not None and found.origin is not None:  # or else its file may have been deleted
            origin = Path(found.origin)
            if origin.suffix != ".py" or not self._comes_first(module, path or sys.path):
                places = []
            places += [origin, origin.parent.resolve() / origin.name]
        for place in places:
            if place in self.texts:
                _earlier_modules.add(module)
                return spec_from_file_location(module, place, loader=_Loader(module, place, self.texts[place]))
        return None

    def replaces(self, loader: SourceFileLoader) -> bool:
        """Return whether these files have another version of a loaded module, or another module of its name."""
        path = Path(loader.path)
        if path in self.texts:
            return isinstance(loader, _Loader) and self.texts[path] != loader.text
        return loader.name in self.modules

    def _comes_first(self, module: str, searched: Sequence[str]) -> bool:
        """Return whether this folder's module wins over a namesake, such as an old copy on PYTHONPATH."""
        is_searched = str(self._folder.joinpath(*module.split(".")[:-1])) in searched
        return is_searched and not self._orders_path and module not in sys.stdlib_module_names

    def _places(self, module: str) -> list[Path]:
        stem = module.replace(".", "/")
        return [self._folder / stem / "__init__.py", self._folder / f"{stem}.py"]


@contextmanager
def importing(folder: Path, files: Mapping[str, bytes]) -> Iterator[None]:
    """Inside the block, import these files of a folder from the given texts."""
    finder = _Finder(folder, files)
    _forget_replaced(finder)
    _earlier_files.update(finder.texts)
    _earlier_modules.update(finder.modules)
    # A new list each time, as another thread may be going through the old one.
    first = next(at for at, each in enumerate(sys.meta_path) if isinstance(each, _Finder) or each is PathFinder)
    sys.meta_path = [*sys.meta_path[:first], finder, *sys.meta_path[first:]]
    _cache_lines(finder)
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]
        _cache_lines(finder)


def is_importing() -> bool:
    """Return whether an `importing` block is open."""
    return any(isinstance(finder, _Finder) for finder in sys.meta_path)


def text_in_memory(path: Path) -> bytes | None:
    """Return a file's text if an open `importing` block has it."""
    for finder in sys.meta_path:
        if isinstance(finder, _Finder) and path in finder.texts:
            return finder.texts[path]
    return None


def _forget_replaced(finder: _Finder) -> None:
    """Unload the modules of earlier blocks that a finder replaces, with all from memory, which may refer to them."""
    loaders = {name: getattr(sys.modules.get(name), "__loader__", None) for name in list(_earlier_modules)}
    replaced = [
        name
        for name, loader in loaders.items()
        if isinstance(loader, SourceFileLoader) and Path(loader.path) in _earlier_files and finder.replaces(loader)
    ]
    if replaced:
        for name, loader in loaders.items():
            if name in replaced or isinstance(loader, _Loader):
                del sys.modules[name]


def _cache_lines(finder: _Finder) -> None:
    """Have tracebacks and `inspect.getsource`, from which TorchScript compiles, read a finder's files as imports do."""
    for path in finder.texts:
        linecache.cache.pop(str(path), None)
        text = text_in_memory(path)
        if text is not None:
            with suppress(SyntaxError, ValueError):  # importing it will say what is wrong
                lines = StringIO(decode_source(text)).readlines()
                linecache.cache[str(path)] = len(text), None, lines, str(path)  # with no time, it is never read again
