"""One env behind one calling convention, whichever Gym API it speaks."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from muster.collector.factory import EnvFactory
from muster.collector.slot import Slot
from muster.core.archive import Array
from muster.core.errors import ConfigError, MusterError, explain
from muster.core.spaces import Flattener, Spaces

Outcome = tuple[list[Array], float, bool, bool, list[float]]
"""The observation's parts, the reward, terminated, truncated, and the `info_keys`, NaN where absent."""


class Started(NamedTuple):
    spaces: Spaces
    first: Outcome


class Crash(NamedTuple):
    cause: str
    is_config_error: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        return cls(explain(error), isinstance(error, ConfigError))


class HostedEnv:
    def __init__(self, factory: EnvFactory, slot: Slot) -> None:
        self.env = factory.build(slot)
        self._seed = slot.seed
        self._info_keys = factory.settings.info_keys
        self._limit = factory.settings.max_episode_steps
        self._steps = 0
        self._takes_seed = _takes_seed(self.env)

    def start(self) -> Started:
        """The first reset also shows whether there is an action mask in `info`."""
        observation, info = self._reset(self._seed)
        spaces = Spaces.of(self.env.observation_space, self.env.action_space, info)
        self._flatten = Flattener(spaces)
        return Started(spaces, (self._flatten(observation, info), 0.0, False, False, []))

    def reset(self, seed: int | None) -> Outcome:
        return self._flatten(*self._reset(seed)), 0.0, False, False, []

    def step(self, action: Any) -> Outcome:
        result = self.env.step(action)
        if len(result) == 5:
            observation, reward, terminated, truncated, info = result
        elif len(result) == 4:
            observation, reward, done, info = result
            truncated = done and _was_time_limit(info or {})
            terminated = done and not truncated
        else:
            raise MusterError(f"step returned {len(result)} values, not five, or four as in the old Gym API.")
        self._steps += 1
        info = info or {}
        return (
            self._flatten(observation, info),
            reward if type(reward) is float else float(np.asarray(reward).item()),
            bool(terminated),
            bool(truncated) or self._steps == self._limit,
            [_number(info, key) for key in self._info_keys] if self._info_keys else [],
        )

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _reset(self, seed: int | None) -> tuple[Any, Mapping[str, Any]]:
        self._steps = 0
        if self._takes_seed:
            result = self.env.reset(seed=seed)
        else:
            if seed is not None and callable(getattr(self.env, "seed", None)):
                self.env.seed(seed)
            result = self.env.reset()
        has_info = isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
        if has_info and not self._takes_seed:  # or is that an old-style observation, a Tuple that ends in a Dict?
            children = getattr(self.env.observation_space, "spaces", None)
            has_info = not (isinstance(children, tuple) and len(children) == 2 and hasattr(children[1], "spaces"))
        return result if has_info else (result, {})


def _takes_seed(env: Any) -> bool:
    """Wrappers pass any keyword on, so the innermost env has the last word."""
    for layer in (env, getattr(env, "unwrapped", env)):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return False
    return True


def _was_time_limit(info: Mapping[str, Any]) -> bool:
    """Old Gym's TimeLimit says so in `info`. Unity's wrapper leaves it in the raw step."""
    return bool(info.get("TimeLimit.truncated") or np.any(getattr(info.get("step"), "interrupted", False)))


def _number(info: Mapping[str, Any], key: str) -> float:
    try:
        return np.nan if (value := info.get(key)) is None else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise ConfigError(f"env.info_keys: info[{key!r}] is {info[key]!r:.80}, not a number.") from None
