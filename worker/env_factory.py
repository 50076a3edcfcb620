"""Builds the env that a config names, in the process that will step it."""

import copy
import importlib
import inspect
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from muster.core.config.code import Json, resolve, restore_code, strip_code
from muster.core.config.section import validate
from muster.core.config.settings import EnvSettings
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.core.system.extras import extra_advice
from muster.worker.slot import EnvMode, Slot
from muster.worker.vector_env import OneRow
from muster.worker.wrappers import check_layers, is_kind, layers_of

DEFAULT_EPISODE_STEPS = 30_000

_UNCHANGING = (float, int, str, ModuleType, type(threading.Lock()), type(threading.RLock()))
_EXTRAS = {"box2d": "box2d", "mujoco": "mujoco", "ale_py": "atari", "opencv": "atari"}
_TO_ARRAYS = {"render_mode": "rgb_array"}


@dataclass(frozen=True)
class EnvFactory:
    settings: EnvSettings
    source: ConfigSource | None = None
    spec: EnvSpec | None = None
    """The id's registration, for a process that has not run the code that registered it."""
    camera: Callable[[Any], Any] | None = None
    """Wraps an env to film it. With one, the env is asked to render to arrays."""
    info_log: Path | None = None
    """A file to which each step's number and the numbers in its `info` are appended, for a trace."""
    groups: dict[str, list[str]] = field(default_factory=dict)
    """`policy.groups`."""
    gives_state: bool | str = False
    """`policy.model.central_critic`."""
    gives_returns: str | None = None
    """The setting for whose sake each agent's return is reported, so that a game's winner is known."""

    @classmethod
    def of(cls, settings: EnvSettings, source: ConfigSource | None, **options: Any) -> "EnvFactory":
        """Make a factory without `env.controls`: they come with the tasks, so an env's process need not load them."""
        return cls(
            settings.model_copy(update={"controls": None}), source, gymnasium.registry.get(settings.id or ""), **options
        )

    @classmethod
    def reload(cls, source: ConfigSource, settings_json: Json, **options: Any) -> "EnvFactory":
        """Rebuild a factory in another process, with its code taken from the config file."""
        settings = restore_code(settings_json, source.load().config, ("env",))
        return cls.of(validate(EnvSettings, settings, "env"), source, **options)

    @property
    def settings_json(self) -> Json:
        return dict(strip_code(dict(self.settings), ("env",)))

    @property
    def may_take_slot(self) -> bool:
        """Whether the factory has a parameter named `slot`. One that is yet to be imported may have."""
        factory = self.settings.factory
        if isinstance(factory, str) and not self.settings.in_processes:
            factory = resolve(factory, "env.factory")
        with suppress(ValueError):  # a class from a C extension may have no signature
            return isinstance(factory, str) or (callable(factory) and "slot" in inspect.signature(factory).parameters)
        return False

    def import_code(self) -> None:
        """Import the env's code ahead of time. Errors are left for `build` to report."""
        module, _, name = (self.settings.id or "").rpartition(":")
        with suppress(ImportError, ConfigError, gymnasium.error.Error):
            if module:
                importlib.import_module(module)
            spec = self.spec or gymnasium.registry.get(name)
            resolve(spec.entry_point if spec else self.settings.factory, "env")

    def uncopyable(self, mode: EnvMode) -> list[str]:
        """Return the kwargs that cannot be copied, which envs in one process share in whole or in part."""
        shared: list[str] = []
        self._arguments(mode, shared)
        return shared

    def build(self, slot: Slot) -> Any:
        env = OneRow(self.build_vector(slot, rows=1)) if self.settings.is_vector else self._build_single(slot)
        return env if self.camera is None else self.camera(env)

    def build_vector(self, slot: Slot, rows: int) -> Any:
        """Build a vector env of `rows` envs, passing `max_episode_steps` if it takes that."""
        settings = self.settings
        factory, kwargs = self._arguments(slot.mode, [])
        limit = {} if settings.max_episode_steps is None else {"max_episode_steps": settings.max_episode_steps}
        if settings.id is not None:
            self.import_code()
            spec = self.spec or gymnasium.registry.get(settings.id.rpartition(":")[2])
            kwargs |= limit if spec and spec.max_episode_steps else {}
            unshaped = {"reward_clipping": False} if "ALE/" in settings.id else {}  # or no return would be the game's
            env = self._make(settings.id, unshaped | kwargs, rows)
        else:
            with suppress(ValueError):  # a class from a C extension may have no signature
                if "max_episode_steps" in inspect.signature(resolve(factory, "env.factory")).parameters:
                    kwargs |= limit
            env = self._call(factory, kwargs | {"num_envs": rows}, slot)
        return self._wrapped(env)

    def _build_single(self, slot: Slot) -> Any:
        settings = self.settings
        factory, kwargs = self._arguments(slot.mode, [])
        env = self._call(factory, kwargs, slot) if settings.id is None else self._make(settings.id, kwargs)
        _refuse_vector_env(env)
        _check_is_env(env, "env.factory")
        for key in ("atari", "discrete_actions"):
            if getattr(settings, key) and has_several_agents(env):
                raise ConfigError(f"env.{key} is for an env of one agent. Use one of PettingZoo's in env.wrappers.")
        if settings.atari:
            try:
                env = gymnasium.wrappers.AtariPreprocessing(env)
            except (gymnasium.error.Error, AttributeError, ValueError) as error:
                raise ConfigError(f"env.atari: {error}{_advice(error)}") from None
        env = _in_turns(self._wrapped(env))
        return env if settings.discrete_actions is None else _with_discrete_actions(env, settings.discrete_actions)

    def _wrapped(self, env: Any) -> Any:
        for index, wrapper in enumerate(self.settings.wrappers):
            key = f"env.wrappers.{index}"
            env = _wrap(env, resolve(wrapper, key), key)
            if not self.settings.is_vector:
                _check_is_env(env, key)
        check_layers(env)
        return env

    def _arguments(self, mode: EnvMode, shared: list[str]) -> tuple[Any, dict[str, Any]]:
        """Return the factory and the kwargs, copied so that one env cannot change another's."""
        settings = self.settings
        memo: dict[int, Any] = {}
        factory, kwargs = settings.factory, settings.kwargs | (settings.eval_kwargs if mode == "eval" else {})
        if isinstance(factory, partial):
            args, keywords = _copy((factory.args, factory.keywords), "env.factory", memo, shared)
            factory = partial(factory.func, *args, **keywords)
        return factory, {key: _copy(value, f"env.kwargs.{key}", memo, shared) for key, value in kwargs.items()}

    def _call(self, factory: Any, kwargs: dict[str, Any], slot: Slot) -> Any:
        factory = resolve(factory, "env.factory")
        try:
            signature = inspect.signature(factory)
        except ValueError:  # a class from a C extension may have none
            return factory(**kwargs)
        if "slot" in signature.parameters:
            slot.make_workdir()
            kwargs = kwargs | {"slot": slot}
        if self.camera and ("render_mode" in signature.parameters or "render_mode" in kwargs):
            kwargs = kwargs | _TO_ARRAYS
        try:
            signature.bind(**kwargs)
        except TypeError as error:
            raise ConfigError(f"env.kwargs do not fit env.factory{signature}: {error}.") from None
        return factory(**kwargs)

    def _make(self, name: str, kwargs: dict[str, Any], rows: int | None = None) -> Any:
        options: dict[str, Any] = {"disable_env_checker": True}
        if self.settings.max_episode_steps is not None:
            options["max_episode_steps"] = -1  # lifts the registered limit; ours counts steps, not Atari frames
        if self.settings.atari:
            options["frameskip"] = 1  # the wrapper skips frames, so that it can take their maximum
        if self.camera:
            kwargs = kwargs | _TO_ARRAYS
        known = self.spec or (f"ale_py:{name}" if name.startswith("ALE/") else name)
        try:
            if rows is None:
                return gymnasium.make(known, **options | kwargs)
            return gymnasium.make_vec(known, rows, "vector_entry_point", **kwargs)
        except (gymnasium.error.Error, ImportError) as error:
            raise ConfigError(f"env.id: cannot make {name!r}: {error}{_advice(error)}") from None
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            if self.camera and "argument 'render_mode'" in str(error):
                raise ConfigError(f"{name} cannot render: it takes no render_mode. Leave --video out.") from None
            key = "env.atari does" if self.settings.atari and "argument 'frameskip'" in str(error) else "env.kwargs do"
            raise ConfigError(f"{key} not fit {name}: {error}") from None


def has_several_agents(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None))


def attribute_of(env: Any, name: str) -> Any:
    """Return an attribute of the env or of any env that it wraps, or None if none has it."""
    with suppress(AttributeError):
        return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
    return None


def time_limit_of(env: Any) -> int | None:
    """Return the env's declared step limit, from a TimeLimit wrapper, its registration or Atari's frames."""
    spec = getattr(getattr(env, "unwrapped", env), "spec", None)
    limits = (
        attribute_of(env, "_max_episode_steps"),
        getattr(spec, "max_episode_steps", None),
        getattr(spec, "kwargs", {}).get("max_num_frames_per_episode"),
    )
    return next((int(float(limit)) for limit in limits if isinstance(limit, Real) and 0 < float(limit) < np.inf), None)


def longest_episode(time_limit: int | None) -> int:
    """Return the step at which an awaited episode is cut, unless a setting says otherwise."""
    return max(time_limit or 0, DEFAULT_EPISODE_STEPS)


def _copy(value: Any, key: str, memo: dict[int, Any], shared: list[str]) -> Any:
    """Deep-copy a value, except for immutable and uncopyable parts. An uncopyable one adds `key` to `shared`."""
    if isinstance(value, _UNCHANGING) or (isinstance(value, np.ndarray) and not value.flags.writeable):
        return value
    if type(value) is dict:
        return {name: _copy(item, key, memo, shared) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy(item, key, memo, shared) for item in value)
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > known:  # these copies are unfinished
            memo.popitem()
        if key not in shared:
            shared.append(key)
        return value


def _check_is_env(env: Any, key: str) -> None:
    if missing := [name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)]:
        raise ConfigError(f"{key} gave a {type(env).__name__}, which has no {', '.join(missing)}.")
    if has_several_agents(env) and not getattr(env, "possible_agents", None):
        raise ConfigError(
            f"{key} gave a {type(env).__name__}, whose observation_space is a method, as in PettingZoo. It then needs "
            "possible_agents, a list of all that may ever take part. For one agent, make it a space."
        )


def _wrap(env: Any, wrapper: Any, key: str) -> Any:
    try:
        return wrapper(env)
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ConfigError(f"{key} cannot wrap the env: {type(error).__name__}: {error}") from None


def _in_turns(env: Any) -> Any:
    """Undo PettingZoo's `turn_based_aec_to_parallel`, which asks players for actions that it then ignores."""
    for layer in layers_of(env):
        if is_kind(layer, "turn_based_aec_to_parallel_wrapper"):
            if layer is not env:
                raise ConfigError(
                    "env: it is a game in turns, under turn_based_aec_to_parallel and further wrappers. Give the env "
                    "in turns itself, with PettingZoo's wrappers for AEC envs."
                )
            return layer.aec_env
    return env


def _refuse_vector_env(env: Any) -> None:
    kind = type(env).__name__
    has_rows = hasattr(env, "num_envs") and hasattr(env, "single_observation_space")
    if has_rows or is_kind(env, "VectorEnv") or is_kind(env, "VecEnv"):
        raise ConfigError(
            f"env.factory gave a {kind}, which is a vector env. It must build a single env: Muster calls it once "
            "for each of system.envs_per_collector. For a factory that takes num_envs, set env.manager='vector'."
        )


def _with_discrete_actions(env: Any, count: int) -> Any:
    space = env.action_space
    if not (isinstance(space, gymnasium.spaces.Box) and space.shape == (1,) and space.is_bounded()):
        raise ConfigError(f"env.discrete_actions needs a bounded Box action of one entry, not {space}.")
    actions = np.linspace(space.low, space.high, count, dtype=space.dtype)
    return gymnasium.wrappers.TransformAction(env, actions.__getitem__, gymnasium.spaces.Discrete(count))


def _advice(error: Exception) -> str:
    for word, extra in _EXTRAS.items():
        if word in str(error).lower() and isinstance(error, gymnasium.error.DependencyNotInstalled | ImportError):
            return f"\n{extra_advice(extra)}"
    if "vector entry point" in str(error):
        return "\nIt has no batched version. Leave env.manager out, or use 'process' or 'envpool'."
    if isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound):
        return "\nIf your config file registers this id, give that file to each collector with --config."
    return ""
