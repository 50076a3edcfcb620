"""Builds the env that a config names, in the process that will step it."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from muster.collector.slot import Slot
from muster.core.code import Json, resolve, restore_code, strip_code
from muster.core.config import ConfigSource
from muster.core.errors import ConfigError
from muster.core.extras import extra_advice
from muster.core.section import validate
from muster.core.settings import EnvSettings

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

    @classmethod
    def of(cls, settings: EnvSettings, source: ConfigSource | None) -> "EnvFactory":
        return cls(settings, source, gymnasium.registry.get(settings.id or ""))

    @classmethod
    def reload(
        cls, source: ConfigSource, settings_json: Json, camera: Callable[[Any], Any] | None = None
    ) -> "EnvFactory":
        """The same factory in another process, with its code taken from the config file."""
        settings = restore_code(settings_json, source.load().config, ("env",))
        return replace(cls.of(validate(EnvSettings, settings, "env"), source), camera=camera)

    @property
    def settings_json(self) -> Json:
        return dict(strip_code(dict(self.settings), ("env",)))

    def build(self, slot: Slot) -> Any:
        settings = self.settings
        kwargs = settings.kwargs | (settings.eval_kwargs if slot.mode == "eval" else {})
        env = self._call(kwargs, slot) if settings.id is None else self._make(settings.id, kwargs)
        if missing := [
            name for name in ("reset", "step", "observation_space", "action_space") if not hasattr(env, name)
        ]:
            raise ConfigError(f"env.factory gave a {type(env).__name__}, which has no {', '.join(missing)}.")
        if settings.atari:
            try:
                env = gymnasium.wrappers.AtariPreprocessing(env)
            except (gymnasium.error.Error, AttributeError, ValueError) as error:
                raise ConfigError(f"env.atari: {error}{_advice(error)}") from None
        if settings.discrete_actions is not None:
            env = _with_discrete_actions(env, settings.discrete_actions)
        return env if self.camera is None else self.camera(env)

    def _call(self, kwargs: dict[str, Any], slot: Slot) -> Any:
        factory = resolve(self.settings.factory, "env.factory")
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

    def _make(self, name: str, kwargs: dict[str, Any]) -> Any:
        options: dict[str, Any] = {"disable_env_checker": True}
        if self.settings.max_episode_steps is not None:
            options["max_episode_steps"] = -1  # lifts the registered limit; ours counts steps, not Atari frames
        if self.settings.atari:
            options["frameskip"] = 1  # the wrapper skips frames, so that it can take their maximum
        if self.camera:
            kwargs = kwargs | _TO_ARRAYS
        try:
            return gymnasium.make(
                self.spec or (f"ale_py:{name}" if name.startswith("ALE/") else name), **options | kwargs
            )
        except (gymnasium.error.Error, ImportError) as error:
            raise ConfigError(f"env.id: cannot make {name!r}: {error}{_advice(error)}") from None
        except TypeError as error:
            if "unexpected keyword argument" not in str(error):
                raise
            if self.camera and "argument 'render_mode'" in str(error):
                raise ConfigError(f"{name} cannot render: it takes no render_mode. Leave --video out.") from None
            key = "env.atari does" if self.settings.atari and "argument 'frameskip'" in str(error) else "env.kwargs do"
            raise ConfigError(f"{key} not fit {name}: {error}") from None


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
    if isinstance(error, gymnasium.error.NameNotFound | gymnasium.error.NamespaceNotFound):
        return "\nIf your config file registers this id, give that file to each collector with --config."
    return ""
