"""Sets a control on the env, or on the wrapper, that has an attribute of that name."""

import copy
import difflib
import inspect
from collections.abc import Collection
from typing import Any

from muster.core.config.controls import Controls
from muster.core.system.errors import ConfigError
from muster.worker.slot import EnvMode
from muster.worker.wrappers import layers_of

_ABSENT = object()
_KEYS = {"collect": "env.controls", "eval": "env.eval_controls"}


def attribute_names(env: Any) -> list[str]:
    return list({name for layer in layers_of(env) for name in dir(layer) if not name.startswith("__")})


def check_names(controls: Controls, attributes: Collection[str], mode: EnvMode) -> None:
    for name in controls:
        if name not in attributes:
            close = difflib.get_close_matches(name, attributes, n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Set it in the env's __init__."
            problem = f"neither the env nor any of its wrappers has an attribute {name!r}"
            raise ConfigError(f"{_KEYS[mode]}: {problem}. {hint}")


def apply_controls(env: Any, controls: Controls, mode: EnvMode) -> None:
    key = _KEYS[mode]
    for name, value in controls.items():
        owners = [layer for layer in layers_of(env) if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT]
        if not owners:
            check_names({name: value}, set(attribute_names(env)) - {name}, mode)  # this raises
        found = inspect.getattr_static(owners[0], name)
        if inspect.isroutine(found) and not inspect.ismethoddescriptor(found):
            raise ConfigError(f"{key}: {name!r} is a method of the env. A control is an attribute, or a property.")
        try:
            setattr(owners[0], name, copy.deepcopy(value))
        except AttributeError as error:
            raise ConfigError(f"{key}: cannot set {name!r} on the env: {error}") from None
