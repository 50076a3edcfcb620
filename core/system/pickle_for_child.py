"""Pickles a user's objects, classes and lambdas included, for a parent to send to its own child.

The child has run neither the user's script nor the config file. So what the objects only name goes with them: a
registered env id, and the target of an import path such as `"__main__:Env"`.
"""

import io
import marshal
import sys
from collections.abc import Mapping
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

CONFIG_MODULE = "__muster_config__"
"""A config file's `__name__`."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.strings: set[str] = set()

    def persistent_id(self, value: Any) -> None:
        """Collect every string that is pickled. Pickle calls this for every object."""
        if isinstance(value, str):
            self.strings.add(value)
        elif isinstance(value, CodeType):
            for constant in value.co_consts:
                self.persistent_id(constant)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


class _Payload:
    def __init__(self, value: object) -> None:
        self.value = value
        self.registrations: dict[str, Any] = {}
        self.modules: dict[str, dict[str, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self.value, self.registrations, self.modules)

    def add_named(self, strings: set[str]) -> bool:
        """Add the env registrations and module attributes that these strings name. Return whether any was new."""
        before = self._size()
        paths = [text.rpartition(":")[::2] for text in strings]
        names = {name for _, name in paths}
        registry = getattr(sys.modules.get("gymnasium"), "registry", {})  # without that import, nothing was registered
        self.registrations |= {
            key: spec for key, spec in registry.items() if {key, key.rpartition("-v")[0] or key} & names
        }
        for module, path in paths:
            if module in ("__main__", CONFIG_MODULE) and module in sys.modules:
                defined, name = vars(sys.modules[module]), path.partition(".")[0]
                self.modules.setdefault(module, {}).update({name: defined[name]} if name in defined else {})
        return self._size() > before

    def _size(self) -> int:
        return len(self.registrations) + sum(1 + len(names) for names in self.modules.values())


def pickle_for_child(value: object) -> bytes:
    """Pickle a value with the env ids and import paths that it names. `pickle.loads` gives it back."""
    whole = _Payload(value)
    while True:
        buffer = io.BytesIO()
        pickler = _Pickler(buffer)
        pickler.dump(whole)
        if not whole.add_named(pickler.strings):
            return buffer.getvalue()


def define(module: str, names: Mapping[str, Any]) -> None:
    """Put names into a module that is not run in this process, so that import paths find them."""
    if module not in sys.modules:
        sys.modules[module] = ModuleType(module)
    vars(sys.modules[module]).update(names)
    cloudpickle.register_pickle_by_value(sys.modules[module])  # a child could not import them


def _unpack(value: object, registrations: dict[str, Any], modules: dict[str, dict[str, Any]]) -> object:
    for module, names in modules.items():
        define(module, names)
    if registrations:
        import gymnasium

        gymnasium.registry.update(registrations)
    return value
