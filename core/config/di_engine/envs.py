"""DI-engine's envs as Gymnasium's, with what DI-engine does to their observations and rewards."""

import re

from muster.core.config.code import Json
from muster.core.config.di_engine.keys import Keys
from muster.core.system.errors import ConfigError

_FIXED: dict[str, Json] = {
    "cartpole": {"id": "CartPole-v1", "max_episode_steps": 200},  # DI-engine's stop values assume this cap
    "pendulum": {"id": "Pendulum-v1"},
    "acrobot": {"id": "Acrobot-v1"},
    "mountain_car": {"id": "MountainCar-v0"},
}
_CURRENT_VERSION = {"lunarlander": 3, "bipedalwalker": 3, "mujoco": 5, "atari": 5}
ENVS = (*_FIXED, *_CURRENT_VERSION)
_DEFAULT_ID = {"lunarlander": "LunarLander-v3", "bipedalwalker": "BipedalWalker-v3"}
_SMALLER_OBSERVATIONS = {("Ant-v5", "[111]"): 105, ("Humanoid-v5", "[376]"): 348}
_PENDULUM_ACTIONS = 11


def translate_env(keys: Keys) -> tuple[Json, Json]:
    """Return the `env` section, and the part of `policy` that DI-engine keeps in its envs."""
    kind, manager = keys.take("create.env.type"), keys.take("create.env_manager.type", "base")
    if kind not in ENVS:
        raise ConfigError(f"create_config.env.type: Muster translates {', '.join(ENVS)}, not {kind!r}.")
    if manager not in ("base", "subprocess", "env_pool"):
        raise ConfigError(
            f"create_config.env_manager.type: must be 'base', 'subprocess' or 'env_pool', not {manager!r}."
        )
    if manager == "env_pool":
        keys.remarks.append("It names EnvPool, and runs Gymnasium's envs in processes.")
    shape = keys.take("policy.model.obs_shape")
    env: Json = (_FIXED.get(kind) or {"id": _current_id(keys, kind)}) | {
        "manager": "inline" if manager == "base" else "process",
        "observation_shape": [shape] if isinstance(shape, int) else shape,
        "action_size": keys.take("policy.model.action_shape"),
    }
    policy: Json = {"preprocess": []}

    if kind in _FIXED and str(keys.take("env.env_id", env["id"])).partition("-")[0] != env["id"].partition("-")[0]:
        keys.remarks.append(f"As in DI-engine, a {kind} env is {env['id']} whatever env.env_id says.")
    if (size := _SMALLER_OBSERVATIONS.get((env["id"], str(env["observation_shape"])))) is not None:
        env["observation_shape"] = [size]
        keys.remarks.append(f"{env['id']} leaves out entries that were always zero, so it observes {size} numbers.")
    if kind == "pendulum":
        keys.require({"env.act_scale": True})
        if not keys.take("env.continuous", True):
            env["discrete_actions"] = _PENDULUM_ACTIONS
    if kind == "atari":
        frames = keys.count("env.frame_stack", 4)
        env |= {"atari": True, "kwargs": {"repeat_action_probability": 0.0}}
        if isinstance(shape, list) and shape[:1] == [frames]:
            env["observation_shape"] = shape[1:]
        policy |= {"preprocess": [{"type": "stack", "size": frames}], "reward_clip": [-1, 1]}
    if keys.take("env.norm_obs.use_norm", False):
        policy["preprocess"].append({"type": "normalize"})
    if keys.take("env.rew_clip", False):
        policy["reward_clip"] = [-10, None]
    keys.require({"env.norm_reward.use_norm": False})
    keys.ignore("Muster always scales actions to the env's bounds", "env.act_scale", "env.use_act_scale")
    return env, policy


def _current_id(keys: Keys, kind: str) -> str:
    given = keys.take("env.env_id", _DEFAULT_ID.get(kind))
    if not isinstance(given, str):
        raise ConfigError(f"env.env_id: a {kind} env needs its id, not {given!r}.")
    name = re.sub(r"^ALE/|(NoFrameskip|Deterministic)?-v\d+$", "", given)
    current = f"{'ALE/' if kind == 'atari' else ''}{name}-v{_CURRENT_VERSION[kind]}"
    if current != given:
        keys.remarks.append(f"It names {given}, and runs on the current version, {current}.")
    return current
