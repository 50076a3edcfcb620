"""Looks through an env's wrappers, and refuses the kinds under which a run would be wrong."""

from collections.abc import Iterator
from typing import Any

from muster.core.system.errors import ConfigError

_FOR_REWARDS = "Remove it: PPO and IMPALA normalize returns themselves, and the others take policy.reward_scale."
_FOR_OBSERVATIONS = "Replace it with policy.preprocess=[dict(type='normalize')]."
_FOR_EITHER = "Replace it with policy.preprocess=[dict(type='normalize')], or for rewards with policy.reward_scale."
_STATISTICS = {"return_rms": _FOR_REWARDS, "obs_rms": _FOR_OBSERVATIONS}
"""Where the wrappers of Gymnasium, old Gym and Stable-Baselines3 keep their running statistics."""


def layers_of(env: Any) -> Iterator[Any]:
    """Yield the env and each that it wraps, from the outermost wrapper inwards."""
    while env is not None:
        yield env
        own = getattr(env, "__dict__", {})
        env = own.get("env", own.get("aec_env"))


def _envs_within(env: Any) -> list[Any]:
    """Return the env and all envs that it holds, under any attribute and at any depth."""
    found = [env]
    for layer in found:
        for value in getattr(layer, "__dict__", {}).values():
            for each in value[:1] if isinstance(value, list | tuple) else [value]:
                is_env = hasattr(type(each), "step") and hasattr(type(each), "reset")
                if is_env and not any(each is known for known in found):
                    found.append(each)
    return found


def is_kind(layer: Any, class_name: str) -> bool:
    """Like `isinstance`, for a class of a library that need not be installed."""
    return any(base.__name__ == class_name for base in type(layer).__mro__)


def check_layers(env: Any) -> None:
    """Refuse an env with running statistics at any depth, and a vector env that makes steps up."""
    for layer in _envs_within(env):
        own, name = getattr(layer, "__dict__", {}), type(layer).__name__
        if getattr(layer, "update_running_mean", True) is not False:
            for attribute, value in own.items():
                if attribute in _STATISTICS or is_kind(value, "RunningMeanStd"):
                    raise _refusal(name, _STATISTICS.get(attribute, _FOR_EITHER))
        if is_kind(layer, "AsyncVectorEnv"):  # whose envs are in other processes, and show only their wrappers' names
            wrappers = layer.call("__str__")[0]
            for wrapper, advice in (("NormalizeReward", _FOR_REWARDS), ("NormalizeObservation", _FOR_OBSERVATIONS)):
                if f"<{wrapper}<" in wrappers:
                    raise _refusal(wrapper, advice)
        elif is_kind(layer, "FunctionalJaxVectorEnv"):
            raise ConfigError(
                f"env.manager: in {name}, one of Gymnasium's vector envs on JAX, all rows stand still while one "
                "resets, so it reports steps that never happened. Leave env.manager out, to step single envs."
            )


def _refusal(wrapper: str, advice: str) -> ConfigError:
    return ConfigError(
        f"env: {wrapper} keeps running statistics in each env. They would differ between collectors, change every "
        f"score, and be missing from the stored policy. {advice}"
    )
