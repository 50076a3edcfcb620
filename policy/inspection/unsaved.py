"""Refuses state that no snapshot carries, unless every process would build it alike.

Two builds under different seeds show what is drawn while a component is built. What was drawn before, as when the
config file ran, differs only between processes. So snapshots carry a sketch of it, for each loader to compare.
"""

import functools
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from muster.core.data.archive import Array, Arrays
from muster.core.system.errors import ConfigError
from muster.core.system.packages import is_built_in, package_of
from muster.policy.inspection.reflection import attributes, is_standard, item_path
from muster.policy.inspection.seeded import seeded

Roots = dict[str, Any]
"""Modules, preprocessors or an act mode, each under the name that a user knows it by."""

_MODULE_INTERNALS = set(vars(nn.Module())) - {"_modules", "_buffers", "_parameters"}
_NUMBERS = (int, float, np.number)


def check_builds(roots: Roots, build: Callable[[], Roots], saved: list[nn.Module]) -> Arrays:
    """Raise if another `build` has other unsaved state than `roots`. Return the sketches of that state."""

    def again(seed: int) -> dict[str, Any]:
        with seeded(seed):
            return _unsaved(build(), saved)

    with seeded(0):
        found = _unsaved(roots, saved)
    other = again(0x5EED) if found else {}
    for path in (path for path in found if path in other and not _is_same(found[path], other[path])):
        # A lone number that no seed decides is a time or a serial number.
        if not isinstance(found[path], _NUMBERS) or _is_same(other[path], again(0x5EED).get(path)):
            raise _refusal(path, "from one build to the next")
    alike = {path: value for path, value in found.items() if path in other and _is_same(value, other[path])}
    return {path: _sketch(value) for path, value in alike.items() if not isinstance(value, int)}  # as a count of calls


def compare_sketches(own: Arrays, stored: Arrays) -> None:
    """Raise unless the sketches are close. Another CPU may round a table of constants differently."""
    for path in own:
        if path in stored and np.abs(own[path] - stored[path]).max() > 1e-4 * own[path][0]:
            raise _refusal(path, "between this process and the one that trained the policy")


def check_unchanged(roots: Roots, sketches: Arrays) -> None:
    """Raise if learning has changed one of the values that `sketches` were made of."""
    found = _Search(roots, list(roots.values())).found
    for path in sketches:
        if path in found and not np.array_equal(_sketch(found[path]), sketches[path]):
            raise _refusal(path, "from what it was before learning")


def _refusal(path: str, where: str) -> ConfigError:
    return ConfigError(
        f"policy: {path} differs {where}, and is in no state_dict, so no snapshot carries it. Keep it in an encoder "
        "or another shared module: a tensor with register_buffer (persistent), modules in an nn.ModuleList. Or draw "
        "it from a generator with a fixed seed."
    )


def _unsaved(roots: Roots, saved: list[nn.Module]) -> dict[str, Any]:
    """Return the unsaved values by path, except those that a pass through an encoder replaces."""
    modules = [root for root in roots.values() if isinstance(root, nn.Module)]
    before = _Search(roots, saved + modules).found
    for each in (each for module in modules for each in module.modules()):
        if is_built_in(type(each)) and callable(probe := getattr(each, "probe", None)):
            probe()
    after = _Search(roots, saved + modules).found
    return {
        path: value
        for path, value in before.items()
        if value is after.get(path) or (isinstance(value, list) and value == after.get(path))
    }


class _Search:
    """Finds the tensors, arrays, numbers and lists of numbers that the roots reach, and that are not saved."""

    def __init__(self, roots: Roots, saved: list[nn.Module]) -> None:
        self.found: dict[str, Any] = {}
        entries = [entry for module in saved for entry in module.state_dict().values()]
        self._storages = {_storage(entry) for entry in entries if isinstance(entry, Tensor)} - {0}
        self._seen: set[int] = set()
        self._waiting = deque(roots.items())
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, _NUMBERS):
            self.found[path] = value
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, Tensor):
                if _storage(value) not in self._storages:
                    self.found[path] = value
            elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
                self.found[path] = value
            elif isinstance(value, list | tuple | deque) and value and all(isinstance(x, _NUMBERS) for x in value):
                self.found[path] = list(value)
            else:
                self._waiting.extend(_contents(path, value))


def _contents(path: str, value: Any) -> list[tuple[str, Any]]:
    kind: type = type(value)
    if isinstance(value, dict):
        return [(item_path(path, key, index), item) for index, (key, item) in enumerate(value.items())]
    if isinstance(value, list | tuple | deque):
        return [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    if isinstance(value, functools.partial):
        return [(path, value.func), (f"{path}.args", value.args), (f"{path}.keywords", value.keywords)]
    if isinstance(value, FunctionType):
        return _arrays_used(path, value)
    if isinstance(value, type) or (is_standard(kind) and kind is not SimpleNamespace):
        return []
    held = {} if is_built_in(kind) else attributes(value)
    if isinstance(value, nn.Module):
        held = _in_module(value, held)
    found = [(f"{path}.{name}", item) for name, item in held.items()]
    for base in (base for base in kind.__mro__ if package_of(base) not in ("builtins", "muster", "torch")):
        for name, item in vars(base).items():
            if isinstance(item, Tensor | np.ndarray | nn.Module | FunctionType) and name != "__init__":
                found.append((f"{path}.{name}", item))
    return found


def _in_module(module: nn.Module, held: dict[str, Any]) -> dict[str, Any]:
    """Return a module's contents, without weights that normalization or pruning derive from saved ones."""
    parameters, buffers, _ = (held.pop(name, {}) for name in ("_parameters", "_buffers", "_modules"))
    derived = {name.removesuffix("_orig").removesuffix("_g") for name in parameters.keys()}  # noqa: SIM118
    if type(module).get_extra_state is not nn.Module.get_extra_state:
        held = {}  # it saves what it must
    own = {name: item for name, item in held.items() if name not in _MODULE_INTERNALS | derived}
    return own | dict(buffers.items()) | dict(parameters.items()) | dict(module.named_children())


def _arrays_used(path: str, function: FunctionType) -> list[tuple[str, Any]]:
    """Return the tensors, arrays and modules in a function's globals and closure."""
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it is still empty
            used[name] = cell.cell_contents
    kinds = Tensor | np.ndarray | nn.Module
    return [(f"{name} in {path}", item) for name, item in used.items() if isinstance(item, kinds)]


def _storage(tensor: Tensor) -> int:
    return 0 if tensor.is_sparse or nn.parameter.is_lazy(tensor) else tensor.untyped_storage().data_ptr()


def _values(value: Any) -> Array:
    if isinstance(value, Tensor):
        value = value.detach().to_dense().cpu()
        value = (torch.view_as_real(value) if value.is_complex() else value).double().numpy()
    return np.nan_to_num(np.asarray(value, np.float64), posinf=1, neginf=-1).ravel()


def _is_same(first: Any, second: Any) -> bool:
    return np.array_equal(_values(first), _values(second))


def _sketch(value: Any) -> Array:
    """Return the norm, and two projections that depend on the order."""
    values = _values(value)
    angles = np.arange(len(values)) ** 1.5
    return np.array([np.linalg.norm(values), values @ np.cos(angles), values @ np.sin(angles)])
