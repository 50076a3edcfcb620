"""Has Python import chosen files from memory, whatever has become of them on the disk."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType


class _Loader(SourceFileLoader):
    def __init__(self, module: str, path: Path, text: bytes) -> None:
        super().__init__(module, str(path))
        self.text = text

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.text, self.path, "exec", dont_inherit=True)


class _Finder:
    """Finds a module where Python would, and gives it the text from memory if that is one of these files."""

    def __init__(self, folder: Path, files: Mapping[str, bytes]) -> None:
        self.texts = {folder / name: text for name, text in files.items()}
        self._folder = folder
        self._names = {part for name in files for part in name.removesuffix(".py").split("/")}

    def find_spec(self, module: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if module.rpartition(".")[2] not in self._names:
            return None
        found = PathFinder.find_spec(module, path)
        if found is not None and found.origin is not None:
            origin = Path(found.origin)
            places = [origin, origin.parent.resolve() / origin.name]
        else:  # it may have been deleted
            places = self._places(module)
        for place in places:
            if place in self.texts:
                _loaded[module] = loader = _Loader(module, place, self.texts[place])
                return spec_from_file_location(module, place, loader=loader)
        return None

    def replaces(self, loader: _Loader) -> bool:
        """Return whether these files have another version of a loaded module, or another module of its name."""
        path = Path(loader.path)
        if path in self.texts:
            return self.texts[path] != loader.text
        return any(place in self.texts for place in self._places(loader.name))

    def _places(self, module: str) -> list[Path]:
        stem = module.replace(".", "/")
        return [self._folder / stem / "__init__.py", self._folder / f"{stem}.py"]


_loaded: dict[str, _Loader] = {}
"""The loader of each module that came from memory."""


@contextmanager
def importing(folder: Path, files: Mapping[str, bytes]) -> Iterator[None]:
    """Inside the block, import these files of a folder from the given texts.

    If an earlier block imported another version of one, all modules of earlier blocks are imported anew.
    """
    finder = _Finder(folder, files)
    live = [name for name, loader in _loaded.items() if getattr(sys.modules.get(name), "__loader__", None) is loader]
    if any(finder.replaces(_loaded[name]) for name in live):
        for name in live:
            del sys.modules[name]
    # A new list each time, as another thread may be going through the old one.
    first = next(at for at, each in enumerate(sys.meta_path) if isinstance(each, _Finder) or each is PathFinder)
    sys.meta_path = [*sys.meta_path[:first], finder, *sys.meta_path[first:]]
    try:
        yield
    finally:
        sys.meta_path = [each for each in sys.meta_path if each is not finder]


def text_of(path: Path) -> bytes:
    """Return a file's text from memory if an `importing` block has it, or else from the disk."""
    for finder in sys.meta_path:
        if isinstance(finder, _Finder) and path in finder.texts:
            return finder.texts[path]
    return path.read_bytes()
