"""Finds a false `tapeable` declaration, by recording a taped function again and comparing the two recordings."""

import pickle
import random
from collections import deque
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import numpy as np

from muster.core.system.errors import ConfigError
from muster.policy.contract import LearnMode, Mode
from muster.policy.tape.kernels import NotTapeable
from muster.policy.tape.recorder import Recording


def audit(mode: Mode[Any], tape: Recording, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Raise unless a call as it is written would now do what the tape does, and nothing besides."""
    before = _python_state(mode)
    try:
        again = Recording(function, args, kwargs, for_compiler=tape.for_compiler)
    except NotTapeable as error:
        raise false_declaration(mode, str(error)) from error
    for name, value in _python_state(mode).items():
        if before.get(name) != value:
            raise false_declaration(mode, f"it changes {name}, which a tape would do only once")
    for recorded, now in zip_longest(tape.outline, again.outline, fillvalue="nothing"):
        if recorded != now:
            raise false_declaration(mode, f"it was recorded with {recorded}, and would now do {now}")


def false_declaration(mode: Mode[Any], reason: str) -> ConfigError:
    return ConfigError(
        f"policy: the @tapeable declaration of {type(mode).__qualname__} or of its modules is false: {reason}. "
        "Recorded code may depend only on its arguments and on tensors that change in place, and may not branch on "
        "their values. Keep a count in a tensor, draw from torch, mark a method @untaped, or remove @tapeable."
    )


def _python_state(mode: Mode[Any]) -> dict[str, object]:
    def outline(value: Any) -> object:
        if isinstance(value, int | float | str):
            return repr(value)
        return len(value) if isinstance(value, list | deque | dict | set) else id(value)

    state = {f"self.{name}": outline(value) for name, value in vars(mode).items()}
    if isinstance(mode, LearnMode):  # in a collector, an env's thread may draw meanwhile
        state["the random state of NumPy or Python"] = pickle.dumps((np.random.get_state(), random.getstate()))
    return state
