"""Checks what envs give before anything is made of it."""

from typing import NamedTuple

import numpy as np

from muster.collector.envs.gym_adapter import Crash
from muster.core.config.settings import EnvSettings
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Spaces
from muster.core.system.errors import ConfigError

_TOO_LARGE = 3e38
"""For float32. A NaN is not below it either."""


class Arrivals(NamedTuple):
    """What some envs answered. One row per env."""

    envs: Array
    observation: Arrays
    reward: Array
    terminated: Array
    truncated: Array
    numbers: Array
    """[envs, info keys], and with several agents each group's return so far."""

    def take(self, rows: Array) -> "Arrivals":
        observation = {name: part[rows] for name, part in self.observation.items()}
        return Arrivals(self.envs[rows], observation, *(column[rows] for column in self[2:]))


def check_declared_shapes(settings: EnvSettings, spaces: Spaces) -> None:
    observation_shape, action_size = settings.observation_shape, settings.action_size
    shapes = [list(space.shape) for space in spaces.observation.values()]
    if observation_shape is not None and shapes != [observation_shape]:
        raise ConfigError(
            f"The config declares the observation shape {observation_shape}, but the env has {shapes[0]}."
        )
    action = spaces.action
    if action_size not in (None, sum(action.choices) if action.kind == "discrete" else action.size):
        raise ConfigError(f"The config declares the action size {action_size}, but the env has {action}.")


def find_faults(arrivals: Arrivals, spaces: Spaces) -> dict[int, Crash]:
    """By row, what must not reach the learner. An empty mask at an episode's end is filled in instead."""
    faults: dict[int, Crash] = {}
    for name, values in (*arrivals.observation.items(), ("reward", arrivals.reward)):
        if values.dtype.kind == "f" and not float(np.vdot(values, values)) < _TOO_LARGE:  # a quick first look
            is_sound = (np.abs(values) < _TOO_LARGE).reshape(len(values), -1).all(axis=1)
            crash = Crash(f"its {name!r} is NaN or infinite, or too large for float32.")
            faults |= dict.fromkeys(np.flatnonzero(~is_sound).tolist(), crash)
        elif values.dtype.kind == "i" and (space := spaces.observation[name]).kind == "discrete":
            entries = values.reshape(len(values), -1)
            if (is_outside := (entries < space.low) | (entries > space.high)).any():
                for row in np.flatnonzero(is_outside.any(axis=1)).tolist():
                    faults[row] = Crash(f"its {name!r} is {values[row]}, which is outside {space}.", is_bad_value=True)
    if (mask := arrivals.observation.get(MASK)) is not None:
        is_stuck = ~spaces.has_legal_action(mask)
        is_over = arrivals.terminated | arrivals.truncated
        mask[is_stuck & is_over] = True
        for row in np.flatnonzero(is_stuck & ~is_over).tolist():
            faults[row] = Crash(f"its {MASK} allows no action.", is_bad_value=True)
    return faults
