"""Adapts a vector env to NumPy arrays, and a vector env of one row to an ordinary env."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import gymnasium
import numpy as np

from muster.core.data.spaces import MASK
from muster.core.system.errors import BadValue, ConfigError
from muster.worker.wrappers import is_kind, layers_of

Autoreset = Literal["NextStep", "SameStep", "Disabled"]

_MODES: dict[str, Autoreset] = {"nextstep": "NextStep", "samestep": "SameStep", "disabled": "Disabled"}


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item) for key, item in tree.items()}
    return tuple(map_leaves(function, item) for item in tree) if isinstance(tree, tuple) else function(tree)


class VectorEnv:
    """A vector env that answers in NumPy. One that uses torch gets its actions as tensors, on its own device."""

    def __init__(self, env: Any, rows: int) -> None:
        wanted = ("reset", "step", "single_observation_space", "single_action_space")
        if missing := [name for name in wanted if not hasattr(env, name)]:
            raise ConfigError(f"env.manager is 'vector', but a {type(env).__name__} has no {', '.join(missing)}.")
        if getattr(env, "num_envs", rows) != rows:
            raise ConfigError(f"env.factory was asked for num_envs={rows}, and gave {env.num_envs}.")
        declared = getattr(env, "metadata", {}).get("autoreset_mode")
        mode = _MODES.get(str(getattr(declared, "value", declared)).lower().replace("_", ""))
        if mode is None:
            raise ConfigError(
                f"env.manager is 'vector', but the env's metadata['autoreset_mode'] is {declared!r}. Only with that "
                "can its episodes be told apart. Set it to one of gymnasium.vector.AutoresetMode."
            )
        self.env, self.autoreset = env, mode
        self._device: Any = None
        self._masks = _mask_method(env)
        self._reset_keys = {"final_obs", "_final_obs", "final_info", "_final_info"}

    def reset(self, **arguments: Any) -> tuple[Any, Any]:
        observation, info = self._answer(self.env.reset(**map_leaves(self._for_env, arguments)), "reset", 2)
        self._reset_keys.update(info)
        return observation, info

    def final_info(self, info: Mapping[str, Any]) -> dict[str, Any]:
        """In SameStep, return the `info` of the steps that ended episodes.

        The env's own is under `final_info`. A wrapper around the vector env adds its keys beside the next reset's.
        """
        if "final_info" not in info:
            return dict(info)
        return {key: rows for key, rows in info.items() if key not in self._reset_keys} | dict(info["final_info"])

    def step(self, actions: Any) -> tuple[Any, ...]:
        answer = self._answer(self.env.step(map_leaves(self._for_env, actions)), "step", 5)
        if self.autoreset != "SameStep" and "final_obs" in answer[-1]:
            raise ConfigError(f"The env gives final_obs, as in SameStep, but its autoreset_mode is {self.autoreset}.")
        return answer

    def _answer(self, answer: Any, call: str, length: int) -> tuple[Any, ...]:
        if not isinstance(answer, tuple) or len(answer) != length or not isinstance(answer[-1], Mapping):
            raise BadValue(f"{call} must return {length} values, the last a dict of arrays, as in Gymnasium.")
        if call == "reset":
            map_leaves(self._note_device, answer[0])
        if self._masks is not None and MASK not in answer[-1]:
            answer = (*answer[:-1], {**answer[-1], MASK: self._masks()})
        return tuple(map_leaves(lambda each: each.detach().cpu().numpy() if hasattr(each, "detach") else each, answer))

    def _note_device(self, part: Any) -> None:
        self._device = part.device if hasattr(part, "detach") else self._device

    def _for_env(self, value: Any) -> Any:
        if self._device is None or not isinstance(value, np.ndarray):
            return value
        import torch  # the env has imported it

        return torch.as_tensor(value, device=self._device)


def _mask_method(env: Any) -> Callable[[], Any] | None:
    """Return what gives all rows' action masks, if the vector env or each env in it has an `action_masks` method."""
    if MASK in getattr(env.single_observation_space, "keys", tuple)():
        return None
    for layer in layers_of(env):
        if callable(method := getattr(type(layer), "action_masks", None)):
            return partial(method, layer)
        is_of_single_envs = is_kind(layer, "SyncVectorEnv") or is_kind(layer, "AsyncVectorEnv")
        if is_of_single_envs and layer.call("has_wrapper_attr", "action_masks")[0]:
            return partial(_masks_of_each, layer)
    return None


def _masks_of_each(env: Any) -> Any:
    return np.array(env.call("action_masks"))


def final_observations(info: Mapping[str, Any]) -> Any:
    """Return the final observations in SameStep: an array with an object per row, or arrays like the observation."""
    if (final := info.get("final_obs")) is None:
        raise ConfigError(
            "An episode has ended, and info has no 'final_obs'. With the autoreset_mode SameStep, that is the only "
            "place for the observation that the last action led to."
        )
    return final


class OneRow(gymnasium.Env[Any, Any]):
    """A vector env of one row as an ordinary env, for playing whole episodes by their seeds."""

    def __init__(self, env: Any) -> None:
        self.env, self._vector = env, VectorEnv(env, rows=1)
        self.observation_space, self.action_space = env.single_observation_space, env.single_action_space
        self.metadata, self.render_mode = env.metadata, getattr(env, "render_mode", None)
        self.spec = getattr(env, "spec", None)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self._vector.reset(seed=None if seed is None else seed % 2**31)
        return _first_row(observation), _first_info(info)

    def step(self, action: Any) -> tuple[Any, ...]:
        observation, *columns, info = self._vector.step(map_leaves(lambda part: np.asarray(part)[None], action))
        reward, terminated, truncated = map(_first_row, columns)
        if self._vector.autoreset == "SameStep" and (terminated or truncated):
            observation, info = final_observations(info), self._vector.final_info(info)
        return _first_row(observation), reward, terminated, truncated, _first_info(info)

    def render(self) -> Any:
        return self.env.render()[0]

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def get_wrapper_attr(self, name: str) -> Any:
        """Return the unwrapped env's attribute. `action_masks` is hidden, as it would give a batch of masks."""
        return None if name == "action_masks" else getattr(getattr(self.env, "unwrapped", self.env), name)


def _first_row(tree: Any) -> Any:
    return map_leaves(lambda rows: rows[0], tree)


def _first_info(info: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _first_info(rows) if isinstance(rows, Mapping) else rows[0] if np.ndim(rows) else rows
        for key, rows in info.items()
        if not key.startswith("_") and np.all(info.get(f"_{key}", True))
    }
