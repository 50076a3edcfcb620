"""The global random generators that an env may draw from: those of `random`, NumPy and torch."""

import pickle
import random
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

States = dict[str, Any]
"""Each generator's state, by the name of its module."""

_GET: dict[str, Any] = {
    "random": random.getstate,
    "numpy": lambda: np.random.get_state(legacy=False),
    "torch": lambda: sys.modules["torch"].get_rng_state().numpy(),
}
_SET: dict[str, Any] = {
    "random": random.setstate,
    "numpy": np.random.set_state,
    "torch": lambda state: sys.modules["torch"].set_rng_state(sys.modules["torch"].from_numpy(state)),
}
_SEED: dict[str, Any] = {
    "random": random.seed,
    "numpy": np.random.seed,
    "torch": lambda seed: sys.modules["torch"].default_generator.manual_seed(seed),
}


def imported() -> list[str]:
    """Return the generators whose modules are imported. An env's own process may have no torch."""
    return [name for name in _GET if name in sys.modules]


def seed_generators(seed: int, names: Iterable[str] | None = None) -> None:
    for name in imported() if names is None else names:
        _SEED[name](seed)


def get_states(names: Iterable[str]) -> States:
    return {name: _GET[name]() for name in names}


def set_states(states: States) -> None:
    for name, state in states.items():
        _SET[name](state)


def drawn_from(before: States) -> set[str]:
    """Return the generators that have been drawn from since they had these states."""
    return {name for name, state in before.items() if pickle.dumps(_GET[name]()) != pickle.dumps(state)}
