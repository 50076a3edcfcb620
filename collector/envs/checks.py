"""Checks the observations and rewards of envs before the policy sees them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from muster.collector.envs.gym_adapter import Crash
from muster.core.config.settings import EnvSettings
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import concatenate
from muster.core.data.spaces import MASK, TOO_LARGE, Space, Spaces
from muster.core.system.errors import ConfigError

_NO_AGENTS = np.zeros(0)


class Arrivals(NamedTuple):
    """What some envs answered. One row per env."""

    envs: Array
    observation: Arrays
    reward: Array
    terminated: Array
    truncated: Array
    numbers: Array
    """The numbers of `env.info_keys`, as [envs, keys]. With several agents, each group's return so far follows."""
    agent_reward: Array = _NO_AGENTS
    """The reward for each agent's latest action, as [envs, agents]. Empty for an env of one agent."""
    agent_flags: Array = _NO_AGENTS
    """Each agent's flags, such as `ACTS`, as [envs, agents]. Empty for an env of one agent."""

    agent_info: Array = _NO_AGENTS
    """Each agent's own numbers of `env.info_keys`, as [envs, agents, keys]. Empty without agents or keys."""
    failed: Array = _NO_AGENTS
    """Whether each step failed, and so has terminated with `env.failure_reward`. Empty without that setting."""

    def take(self, rows: Array) -> "Arrivals":
        observation = {name: part[rows] for name, part in self.observation.items()}
        columns = (column if column is _NO_AGENTS else column[rows] for column in self[2:])
        return Arrivals(self.envs[rows], observation, *columns)

    def without(self, rows: Collection[int]) -> "Arrivals | None":
        kept = self.take(np.delete(np.arange(len(self.envs)), list(rows))) if rows else self
        return kept if len(kept.envs) else None

    @classmethod
    def join(cls, parts: "Sequence[Arrivals]") -> "Arrivals | None":
        if len(parts) < 2:
            return parts[0] if parts else None
        envs, observations, *columns = zip(*parts, strict=True)
        joined = (each[0] if each[0] is _NO_AGENTS else np.concatenate(each) for each in columns)
        return cls(np.concatenate(envs), concatenate(observations), *joined)


def check_declared_shapes(settings: EnvSettings, spaces: Spaces) -> None:
    shape, action_size = settings.observation_shape, settings.action_size
    shapes = [list(space.shape) for space in spaces.observation.values()]
    if shape is not None and shapes != [shape]:
        raise ConfigError(f"The config declares the observation shape {shape}, but the env has {shapes[0]}.")
    action = spaces.action
    if action_size not in (None, sum(action.choices) if action.kind == "discrete" else action.size):
        raise ConfigError(f"The config declares the action size {action_size}, but the env has {action}.")


def find_faults(arrivals: Arrivals, spaces: Spaces) -> dict[int, Crash]:
    """Return a crash for each row that must not reach the learner. Fill in an empty mask at an episode's end."""
    faults: dict[int, Crash] = {}
    for name, values in (*arrivals.observation.items(), ("reward", arrivals.reward)):
        if values.dtype.kind == "f" and not float(np.vdot(values, values)) < TOO_LARGE**2:  # a quick first look
            faults |= _too_large(name, values, None if values is arrivals.reward else spaces.observation[name])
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


def _too_large(name: str, values: Array, space: Space | None) -> dict[int, Crash]:
    """Return a crash for each row that is NaN or too large. A space's finite bounds can raise the limit."""
    limit = space.largest_reading if space else TOO_LARGE
    largest = np.abs(values).reshape(len(values), -1).max(axis=1)
    return {
        row: Crash(f"its {name!r} is NaN or infinite, or too large to learn from: {largest[row]:g}.")
        for row in np.flatnonzero(~(largest <= limit)).tolist()
    }
