"""The env manager that steps EnvPool's C++ version of a Gymnasium env, many envs to a call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import gymnasium
import numpy as np

from muster.collector.envs.adapters import build_adapter
from muster.collector.envs.gym_adapter import Started
from muster.collector.envs.info import lookup, names_in
from muster.collector.managers.manager import Manager, Reply
from muster.core.config.controls import Controls
from muster.core.data.spaces import PLAIN, Spaces, as_declared
from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.core.system.processes import maths_threads
from muster.worker.env_factory import EnvFactory
from muster.worker.service import CallCounter
from muster.worker.slot import Slot

_RESET = object()


class PoolManager(Manager):
    """Queues calls to its envs. `receive` runs them as one batched reset and one batched step for each pool.

    A pool takes seeds only as it is made. So the envs that were given seeds since the last `receive` get a
    new pool together, and an old one goes with its last env.
    """

    def __init__(self, factory: EnvFactory, counter: CallCounter) -> None:
        self._factory, self._counter = factory, counter
        self._spaces: Spaces | None = None
        self._time_limit: int | None = None
        self._places: dict[int, tuple[Any, int]] = {}
        """Each env's pool, and its number there."""
        self._seeds: dict[int, int] = {}
        self._starting: set[int] = set()
        self._calls: dict[int, Any] = {}

    def start(self, env: int, slot: Slot, build_seed: int) -> None:
        if self._spaces is None:  # Gymnasium's env has the last word, as evaluation and deployment use it
            with closing(build_adapter(self._factory, slot, build_seed)) as original:
                self._counter.resets += 1
                self._spaces, self._time_limit, *_ = original.start()
        self._starting.add(env)
        self.reset(env, slot.seed, {})

    def reset(self, env: int, seed: int | None, controls: Controls) -> None:
        self._calls[env] = _RESET
        if seed is not None:
            self._seeds[env] = seed % 2**31

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self._calls.update(zip(envs, actions, strict=True))

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        if self._seeds:
            pool = self._make_pool(list(self._seeds.values()))
            self._places |= {env: (pool, number) for number, env in enumerate(self._seeds)}
            self._seeds = {}
        batches: dict[tuple[Any, bool], dict[int, int]] = defaultdict(dict)
        for env, call in self._calls.items():
            pool, number = self._places[env]
            batches[pool, call is _RESET][number] = env
        replies = [reply for (pool, is_reset), envs in batches.items() for reply in self._call(pool, is_reset, envs)]
        self._calls, self._starting = {}, set()
        return replies

    def stop(self, env: int) -> None:
        self._places.pop(env, None)

    def close(self) -> None:
        self._places.clear()

    def _call(self, pool: Any, is_reset: bool, envs: dict[int, int]) -> Iterator[tuple[int, Reply]]:
        """Reset or step some envs of a pool, and yield their replies. `envs` are by their number in the pool."""
        assert self._spaces is not None
        numbers, count = np.array(list(envs), np.int32), len(envs)
        if is_reset:
            self._counter.resets += count
            observation, info = pool.reset(numbers)
            columns: list[Any] = [[0.0] * count, [False] * count, [False] * count, [[]] * count, [[]] * count]
        else:
            self._counter.steps += count
            observation, *ends, info = pool.step(np.array([self._calls[env] for env in envs.values()]), numbers)
            columns = [*(column.tolist() for column in ends), *self._read_info(info, count)]
        space = self._spaces.observation[PLAIN]
        observation = as_declared(observation, np.dtype(space.dtype), PLAIN).reshape(count, *space.shape)
        outcomes: Iterator[Any] = zip(([row] for row in observation), *columns, [()] * count, strict=True)
        for number, outcome in zip(info["env_id"].tolist(), outcomes, strict=True):
            env = envs[number]
            yield env, Started(self._spaces, self._time_limit, outcome, []) if env in self._starting else outcome

    def _read_info(self, info: dict[str, Any], count: int) -> tuple[list[Any], list[Any]]:
        """Return the numbers and the names that an `InfoReader` would, for each of the envs."""
        if not (keys := self._factory.settings.info_keys):
            return [[]] * count, [[]] * count
        numbers = np.full((count, len(keys)), np.nan)
        for column, key in enumerate(keys):
            if (values := lookup(info, key)) is not None:
                if np.size(values) != count or isinstance(values, dict):
                    raise ConfigError(f"env.info_keys: EnvPool's info[{key!r}] is not one number for each env.")
                numbers[:, column] = np.ravel(values)
        return numbers.tolist(), [list(names_in(info)) if np.isnan(numbers).any() else []] * count

    def _make_pool(self, seeds: list[int]) -> Any:
        settings = self._factory.settings
        assert self._spaces is not None and settings.id is not None
        require_extra("envpool", "envpool")
        import envpool

        name, options = _atari(settings.id) if settings.atari else (settings.id, {})
        if settings.max_episode_steps is not None:
            options["max_episode_steps"] = settings.max_episode_steps
        try:
            pool = envpool.make_gymnasium(
                name, num_envs=len(seeds), seed=seeds, num_threads=maths_threads(), **options | settings.kwargs
            )
        except (AssertionError, TypeError, ValueError) as error:
            raise ConfigError(f"env.manager: EnvPool cannot make {settings.id!r}: {error}") from None
        shapes = {name: space.shape for name, space in self._spaces.stored.items()}
        shape = pool.observation_space.shape
        if shapes != {PLAIN: shape[1:] if settings.atari else shape}:  # EnvPool's Atari has an axis for a frame stack
            raise ConfigError(f"env.manager: EnvPool's {settings.id} has other observations than Gymnasium's.")
        return pool


def _atari(name: str) -> tuple[str, dict[str, Any]]:
    """Return EnvPool's name for a game, and the options that match Gymnasium's env with `env.atari`."""
    registered = gymnasium.spec(name.rpartition(":")[2]).kwargs
    options = {key: registered[key] for key in ("repeat_action_probability", "full_action_space")}
    options |= {"max_episode_steps": registered["max_num_frames_per_episode"] // 4}
    return f"{registered['game'].title().replace('_', '')}-v5", options | {"stack_num": 1, "use_fire_reset": False}
