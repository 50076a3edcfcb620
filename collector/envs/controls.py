"""Sets a control on the env, or on the wrapper, that has an attribute of that name."""

import copy
import difflib
import inspect
from collections.abc import Iterator
from typing import Any

from muster.core.config.controls import Controls
from muster.core.system.errors import ConfigError
from muster.worker.slot import EnvMode

_ABSENT = object()


def apply_controls(env: Any, controls: Controls, mode: EnvMode) -> None:
    key = "env.eval_controls" if mode == "eval" else "env.controls"
    for name, value in controls.items():
        owners = (layer for layer in _layers(env) if inspect.getattr_static(layer, name, _ABSENT) is not _ABSENT)
        if (owner := next(owners, None)) is None:
            close = difflib.get_close_matches(name, [known for layer in _layers(env) for known in dir(layer)], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else "Set it in the env's __init__."
            raise ConfigError(f"{key}: neither the env nor any of its wrappers has an attribute {name!r}. {hint}")
        if inspect.isroutine(found := inspect.getattr_static(owner, name)) and not inspect.ismethoddescriptor(found):
            raise ConfigError(f"{key}: {name!r} is a method of the env. A control is an attribute, or a property.")
        try:
            setattr(owner, name, copy.deepcopy(value))
        except AttributeError as error:
            raise ConfigError(f"{key}: cannot set {name!r} on the env: {error}") from None


def _layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper inwards."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env"))
