"""Turns a config file or dict, and `--set` changes, into a plain dict. EasyDict ends here."""

import ast
import difflib
import os
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from easydict import EasyDict

from muster.core.config import di_engine
from muster.core.config.code import Json
from muster.core.config.own_code import OwnCode
from muster.core.system.errors import ConfigError, refuse_exit
from muster.core.system.memory_imports import is_importing, text_in_memory
from muster.core.system.pickle_for_child import CONFIG_MODULE, define

ConfigLike = Mapping[str, Any] | Sequence[Mapping[str, Any]] | str | os.PathLike[str]

BUNDLED = Path(__file__).parents[2] / "configs"

_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ALWAYS_TEXT = ("name", "env.id", "policy.init_from", "policy.demonstrations", "policy.experience")
_loading: ContextVar[Path | None] = ContextVar("loading", default=None)


class Loaded(NamedTuple):
    config: Json
    notices: list[str]


@dataclass(frozen=True)
class ConfigSource:
    """Where a config comes from. Each process loads it for itself, so a file's code is never pickled."""

    path: Path | None = None
    given: Any = None
    changes: dict[str, Any] = field(default_factory=dict)
    """New values by dotted key."""
    code: OwnCode | None = None
    """The user's code as it was pinned. Without it, each load reads the files as they are then."""

    @classmethod
    def of(cls, config: ConfigLike) -> "ConfigSource":
        """Make a source from a path, a bundled config's name, a dict, or the list of a DI-engine config's dicts."""
        if (path := _loading.get()) is not None:
            raise ConfigError(f'{path} starts a run when it is loaded. Put that under `if __name__ == "__main__":`.')
        return cls(path=find_config(Path(config))) if isinstance(config, str | os.PathLike) else cls(given=config)

    def changed(self, changes: Mapping[str, Any]) -> "ConfigSource":
        return replace(self, changes=self.changes | dict(changes))

    def pin(self) -> "tuple[ConfigSource, Loaded]":
        """Load the config. Also return a source that keeps to the code as it is now, whatever is edited later."""
        if self.code is None:
            code, loaded = self._read_and_load()
            return replace(self, code=code.with_named(loaded.config).with_origin(loaded.config)), loaded
        loaded = self.load()
        return replace(self, code=self.code.with_named(loaded.config)), loaded

    def _read_and_load(self) -> tuple[OwnCode, Loaded]:
        code = OwnCode.read(self.path)
        loaded = replace(self, code=code).load()
        if code.edited() or code.with_more(modules=code.others).files != code.files:
            code = OwnCode.read(self.path)  # the config has generated a module
            loaded = replace(self, code=code).load()
        return code, loaded

    @property
    def own_code(self) -> OwnCode:
        """The pinned code, which is empty before `pin`."""
        return self.code or OwnCode()

    def load(self) -> Loaded:
        if self.path is None:
            given = _plain(self.given)
        elif self.code is None and not is_importing():  # so that it gets its own modules, and not another config's
            return self._read_and_load()[1]
        else:
            with self.own_code.imported():
                given = _plain(_execute(self.path))
        if isinstance(given, list) and len(given) in (2, 3) and all(isinstance(part, dict) for part in given):
            config, notices = di_engine.translate(*given)
        elif isinstance(given, dict):
            config, notices = given, []
        else:
            raise ConfigError(f"A config is a dict, not {given!r:.80}.")
        if self.path is not None:
            config.setdefault("name", self.path.stem[:100])
        return Loaded(with_changes(config, self.changes), notices)


def with_changes(config: Json, changes: Mapping[str, Any]) -> Json:
    """Return a copy of the config with new values at these dotted keys."""
    changed: Json = _plain(config)
    for key, value in changes.items():
        _assign(changed, key, value)
    return changed


def parse_change(text: str) -> tuple[str, Any]:
    """Read `KEY=VALUE`. The value is a Python literal, a `dict(...)` of them, or else text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not equals or not all(key.split(".")):
        raise ConfigError(f"--set takes KEY=VALUE, as in policy.learn.epochs=4, not {text!r}.")
    try:
        parsed = ast.literal_eval(_Literals().visit(ast.parse(value, mode="eval")))
    except (SyntaxError, ValueError, TypeError):
        return key, value
    return key, value if key in _ALWAYS_TEXT and not isinstance(parsed, str | list | tuple | None) else parsed


class _Literals(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id.lower()]) if node.id.lower() in _WORDS else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(node.func, ast.Name) or node.func.id != "dict" or node.args:
            return node
        return ast.Dict([ast.Constant(k.arg) for k in node.keywords], [self.visit(k.value) for k in node.keywords])


def _assign(config: Json, key: str, value: Any) -> None:
    section: Any = config
    *parents, last = key.split(".")
    try:
        for name in parents:
            if isinstance(section, dict) and not isinstance(section.get(name), dict | list):
                section[name] = {}
            section = section[int(name) if isinstance(section, list) else name]
        section[int(last) if isinstance(section, list) else last] = _plain(value, key)
    except (ValueError, IndexError, TypeError):
        raise ConfigError(f"--set {key}: the config has no such place.") from None


def find_config(path: Path) -> Path:
    bundled = {file.stem: file for file in sorted(BUNDLED.glob("[!_]*.py"))}
    if path.expanduser().is_file():
        return path.expanduser().resolve()
    if str(path) in bundled:
        return bundled[str(path)]
    close = difflib.get_close_matches(path.stem, bundled, n=1)
    hint = f"Did you mean {close[0]}?" if close else f"The bundled ones are {', '.join(bundled)}."
    raise ConfigError(f"There is no config file or bundled config named {str(path)!r}. {hint}")


def _execute(path: Path) -> Any:
    entered = _loading.set(path)
    try:
        with imports_from(str(path.parent)):
            names = _run(path)
    except ConfigError:
        raise
    except SystemExit as error:
        raise refuse_exit(error, f"Cannot load {_place(path, error)}") from None
    except Exception as error:
        advice = ". Save it as UTF-8." if "null bytes" in str(error) else ""  # PowerShell's > writes UTF-16
        raise ConfigError(f"Cannot load {_place(path, error)}: {type(error).__name__}: {error}{advice}") from None
    finally:
        _loading.reset(entered)
    define(CONFIG_MODULE, names)
    if "main_config" in names and "create_config" in names:
        return [names["main_config"], names["create_config"], names.get("system_config", {})]
    if "config" not in names:
        raise ConfigError(f"{path} must define `config`, as in: config = dict(env=..., policy=...)")
    return names["config"]


def _run(path: Path) -> dict[str, Any]:
    """Run a config file as a script, and return its globals. Unlike `runpy`, this takes the pinned text."""
    module, earlier, argv = ModuleType(CONFIG_MODULE), sys.modules.get(CONFIG_MODULE), sys.argv[:1]
    module.__file__, text = str(path), text_in_memory(path)
    sys.modules[CONFIG_MODULE], sys.argv[:1] = module, [str(path)]
    try:
        exec(compile(path.read_bytes() if text is None else text, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.modules[CONFIG_MODULE], sys.argv[:1] = earlier or ModuleType(CONFIG_MODULE), argv
    return vars(module)


@contextmanager
def imports_from(folder: str) -> Iterator[None]:
    """Let a config import the files beside it, as a script does.

    Afterwards the standard library comes first again, so that a stray `queue.py` there does not break torch.
    """
    standard_library = str(Path(os.__file__).parent)

    def move_behind_standard_library() -> None:
        sys.path.remove(folder)
        sys.path.insert(sys.path.index(standard_library) + 1, folder)

    if folder in sys.path:
        if sys.path.index(folder) > sys.path.index(standard_library):  # and perhaps behind another config's folder
            move_behind_standard_library()
        yield
        return
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        move_behind_standard_library()


def _place(path: Path, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    return f"{path}, line {lines[-1]}" if lines else str(path)


def _plain(value: Any, at: str = "") -> Any:
    """Return a copy in built-in containers. What is passed on to the env keeps its tuples and its arrays."""
    is_for_env = at.removeprefix("sweep.space.").startswith(("env.kwargs.", "env.eval_kwargs."))
    is_section = isinstance(value, Mapping) and not is_for_env and not hasattr(value, "sample")  # as a Dict space has
    if type(value) is dict or isinstance(value, EasyDict) or is_section:
        items = dict.items(value) if isinstance(value, dict) else value.items()  # a key may hide `items`
        return {key: _plain(item, f"{at}.{key}" if at else str(key)) for key, item in items}
    if type(value) in (list, tuple):
        return (type(value) if is_for_env else list)(_plain(item, at) for item in value)
    return value.tolist() if isinstance(value, np.generic | np.ndarray) and not is_for_env else value
