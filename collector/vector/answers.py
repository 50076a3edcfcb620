"""Reads a vector env's answers into arrays of our own, since it may write over those that it gave."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.envs.info import lookup
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Flattener, Spaces, as_declared
from muster.core.system.errors import BadValue, ConfigError
from muster.worker.vector_env import final_observations

Info = Mapping[str, Any]


class Reader:
    def __init__(self, spaces: Spaces, rows: int, info_keys: Sequence[str]) -> None:
        self._spaces, self._keys, self._envs = spaces, info_keys, np.arange(rows)
        self._mask_size = spaces.stored[MASK].size if spaces.mask_in else 0

    def resets(self, observation: Any, info: Info) -> Arrivals:
        zeros, flags = np.zeros(len(self._envs)), np.zeros(len(self._envs), bool)
        return Arrivals(self._envs, self._parts(observation, info), zeros, flags, flags, np.zeros((len(zeros), 0)))

    def steps(self, observation: Any, reward: Any, terminated: Any, truncated: Any, info: Info) -> Arrivals:
        return Arrivals(
            self._envs,
            self._parts(observation, info),
            self._column(reward, "reward", (), np.float64),
            self._column(terminated, "terminated", (), bool),
            self._column(truncated, "truncated", (), bool),
            self._numbers(info),
        )

    def put_finals(self, steps: Arrivals, ended: Array, info: Info, final_info: Info) -> None:
        """Write the final observations and info into the ended rows, where SameStep shows the next episode."""
        final = final_observations(info)
        if isinstance(final, np.ndarray) and final.dtype == object:
            flatten = Flattener(self._spaces)
            parts = zip(*(flatten(each, {}) for each in final[ended]), strict=True)
            finals = dict(zip(self._spaces.stored, map(np.stack, parts), strict=True))
        else:
            finals = {name: part[ended] for name, part in self._parts(final, {}).items()}
        if self._spaces.mask_in == "info":
            finals[MASK] = self._mask(final_info.get(MASK))[ended]
        for name, part in finals.items():
            steps.observation[name][ended] = part
        steps.numbers[ended] = self._numbers(final_info)[ended]

    def _parts(self, observation: Any, info: Info) -> Arrays:
        parts = {}
        for name, space in self._spaces.observation.items():
            value = observation
            try:
                for key in self._spaces.routes[name]:
                    value = value[key]
            except (LookupError, TypeError):
                raise BadValue(f"the observation has no {name!r}, though its space has.") from None
            parts[name] = self._column(value, name, space.shape, space.dtype)
        if self._spaces.mask_in:
            parts[MASK] = self._mask((observation if self._spaces.mask_in == "observation" else info).get(MASK))
        return parts

    def _mask(self, given: Any) -> Array:
        """Return the action masks. A missing one allows no action, which is a fault except at an episode's end."""
        if given is None:
            return np.zeros((len(self._envs), self._mask_size), bool)
        return self._column(np.hstack(given) if isinstance(given, tuple) else given, MASK, (self._mask_size,), bool)

    def _numbers(self, info: Info) -> Array:
        numbers = np.full((len(self._envs), len(self._keys)), np.nan)
        for column, key in enumerate(self._keys):
            if (values := lookup(info, key)) is not None:
                try:
                    values = self._column(values, key, (), np.float64)
                except BadValue as error:
                    raise ConfigError(f"env.info_keys: {error} It takes one number for each env.") from None
                numbers[:, column] = np.where(_rows_with(info, key), values, np.nan)
        return numbers

    def _column(self, value: Any, name: str, shape: tuple[int, ...], dtype: Any) -> Array:
        array, wanted = as_declared(value, np.dtype(dtype), name), (len(self._envs), *shape)
        is_one_number_each = array.size == len(self._envs) == math.prod(wanted)
        if array.shape != wanted and not is_one_number_each:
            raise BadValue(f"{name!r} has shape {array.shape}, but {wanted[0]} envs should give {wanted}.")
        return array.reshape(wanted).copy()


def _rows_with(info: Info, key: str) -> Any:
    """Return which rows have a key. Gymnasium marks them under `_KEY`, beside the key or a dict that holds it."""
    for name, inner in info.items():
        if key not in info and isinstance(inner, Mapping) and key.startswith(f"{name}."):
            return np.logical_and(info.get(f"_{name}", True), _rows_with(inner, key.removeprefix(f"{name}.")))
    return info.get(f"_{key}", True)
