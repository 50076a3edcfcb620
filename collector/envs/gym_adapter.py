"""One env behind one calling convention, whichever Gym API it speaks."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from muster.collector.envs.controls import apply_controls, attribute_names
from muster.collector.envs.info import InfoReader, log_numbers
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, PLAIN, Flattener, Spaces, show
from muster.core.system.errors import BadValue, ConfigError, explain
from muster.worker.env_factory import EnvFactory, attribute_of, time_limit_of
from muster.worker.slot import Slot

Outcome = tuple[list[Array], float, bool, bool, list[float], list[str], Sequence[Array]]
"""The observation's parts, the reward, terminated, truncated, what an `InfoReader` gives, and with several agents
their rewards and flags."""

_FLAGS, _NUMBERS, _SEQUENCES = (bool, np.bool_), (float, int), (tuple, list)


class Started(NamedTuple):
    spaces: Spaces
    time_limit: int | None
    first: Outcome
    attributes: list[str]
    """The names that a control may have."""


class Crash(NamedTuple):
    cause: str
    is_config_error: bool = False
    is_bad_value: bool = False

    @classmethod
    def of(cls, error: BaseException) -> "Crash":
        return cls(explain(error), isinstance(error, ConfigError), isinstance(error, BadValue))


class GymAdapter:
    def __init__(self, env: Any, factory: EnvFactory, slot: Slot) -> None:
        if factory.gives_returns:
            raise ConfigError(f"{factory.gives_returns}: this is not a game of two sides. The env has one agent.")
        if factory.groups or factory.gives_state:
            key = "policy.groups" if factory.groups else "policy.model.central_critic"
            raise ConfigError(f"{key} is for an env of several agents, and this one has one. Remove it.")
        self.env, self._seed, self._mode = env, slot.seed, slot.mode
        self._read_info = InfoReader(factory.settings.info_keys) if factory.settings.info_keys else None
        self._limit, self._info_log = factory.settings.max_episode_steps, factory.info_log
        self._steps = 0
        self._takes_seed = _takes_seed(self.env)

    def start(self) -> Started:
        """Reset the env for the first time, and find its spaces and where it gives any action mask."""
        observation, info = self._reset(self._seed)
        spaces = Spaces.of(self.env.observation_space, self.env.action_space, info)
        method = attribute_of(self.env, "action_masks")
        self._mask_method = method if callable(method) and spaces.mask_in is None else None
        if self._mask_method is not None:
            spaces = Spaces.of(self.env.observation_space, self.env.action_space, {MASK: None})
        self._flatten, self._has_mask = Flattener(spaces), spaces.mask_in is not None
        plain = spaces.observation[PLAIN] if list(spaces.stored) == [PLAIN] and not spaces.routes[PLAIN] else None
        self._plain = plain and (np.dtype(plain.dtype), plain.shape)
        """The dtype and shape of an observation that is one array, and so can be taken as it is."""
        time_limit = self._limit or time_limit_of(self.env)
        return Started(spaces, time_limit, self._first(observation, info), attribute_names(self.env))

    def reset(self, seed: int | None, controls: Controls) -> Outcome:
        if controls:
            apply_controls(self.env, controls, self._mode)
        return self._first(*self._reset(seed))

    def step(self, action: Any) -> Outcome:
        result = self.env.step(action)
        if type(result) is not tuple or len(result) != 5:
            result = _as_five(result)
        observation, reward, terminated, truncated, info = result
        if type(info) is not dict:
            info = _as_info(info)
        if terminated is not False or truncated is not False:
            terminated, truncated = as_flag(terminated, "terminated"), as_flag(truncated, "truncated")
        self._steps += 1
        if self._info_log is not None:
            log_numbers(self._info_log, self._steps, info)
        numbers, names = self._read_info(info) if self._read_info else ([], [])
        if MASK in info and not self._has_mask:
            names.append(MASK)
        if self._mask_method is not None:  # an episode that has terminated needs no mask, and may have none
            info = {} if terminated else {MASK: self._mask_method()}
        is_as_declared = type(observation) is np.ndarray and (observation.dtype, observation.shape) == self._plain
        parts = [observation] if is_as_declared else self._flatten(observation, info)
        reward = float(reward if isinstance(reward, _NUMBERS) else as_number(reward, "reward"))
        return parts, reward, terminated, truncated or self._steps == self._limit, numbers, names, ()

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
        if has_info and not self._takes_seed:  # an old-style Tuple observation that ends in a Dict looks the same
            children = getattr(self.env.observation_space, "spaces", None)
            has_info = not (isinstance(children, tuple) and len(children) == 2 and hasattr(children[1], "spaces"))
        return result if has_info else (result, {})

    def _first(self, observation: Any, info: Mapping[str, Any]) -> Outcome:
        if self._mask_method is not None:
            info = {MASK: self._mask_method()}
        try:
            return self._flatten(observation, info), 0.0, False, False, [], [], ()
        except BadValue:
            if self._is_pair_with_observation(observation, info):
                raise BadValue(f"reset returned an info that is {show(observation[1])}, not a dict.") from None
            raise

    def _is_pair_with_observation(self, result: Any, info: Mapping[str, Any]) -> bool:
        with suppress(BadValue):
            return isinstance(result, tuple) and len(result) == 2 and bool(self._flatten(result[0], info))
        return False


def _takes_seed(env: Any) -> bool:
    """Return whether `reset` takes a seed. Wrappers pass any keyword on, so the innermost env is asked too."""
    for layer in (env, getattr(env, "unwrapped", env)):
        parameters = inspect.signature(layer.reset).parameters
        if "seed" not in parameters and not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            return False
    return True


def _as_five(result: Any) -> Sequence[Any]:
    """Return a step's result as Gymnasium gives it, also from the four values of the old Gym API."""
    if not isinstance(result, _SEQUENCES) or len(result) not in (4, 5):
        given = f"{len(result)} values" if isinstance(result, _SEQUENCES) else show(result)
        raise BadValue(
            f"step returned {given}, not five: (observation, reward, terminated, truncated, info). "
            "Four will do, as in the old Gym API."
        )
    if len(result) == 5:
        return result
    observation, reward, done, info = result
    info, done = _as_info(info), as_flag(done, "done")
    truncated = done and _was_time_limit(info)
    return observation, reward, done and not truncated, truncated, info


def _was_time_limit(info: Mapping[str, Any]) -> bool:
    """Return whether an old-style `done` was a truncation, by Gym's TimeLimit or by Unity's raw step."""
    return bool(info.get("TimeLimit.truncated") or np.any(getattr(info.get("step"), "interrupted", False)))


def _as_info(value: Any) -> Mapping[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise BadValue(f"step returned an info that is {show(value)}, not a dict.")
    return value or {}


def as_flag(value: Any, field: str) -> bool:
    return bool(value if value is None or isinstance(value, _FLAGS) else as_number(value, field, "True or False"))


def as_number(value: Any, field: str, wanted: str = "one number") -> Any:
    with suppress(TypeError, ValueError):
        if not isinstance(item := np.asarray(value).item(), str | bytes):
            return float(item)
    raise BadValue(f"step returned a {field!r} that is {show(value)}, not {wanted}.")
