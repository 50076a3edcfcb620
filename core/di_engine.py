"""Translates a DI-engine config into a Muster config. Nothing else knows that form."""

import difflib
import math
from collections.abc import Iterator
from fnmatch import fnmatchcase
from typing import Any

from muster.core.code import Json
from muster.core.errors import ConfigError

_ENVS: dict[str, Json] = {
    "cartpole": {"id": "CartPole-v1", "max_episode_steps": 200},  # DI-engine's stop values assume this cap
    "pendulum": {"id": "Pendulum-v1"},
    "acrobot": {"id": "Acrobot-v1"},
    "mountain_car": {"id": "MountainCar-v0"},
}

_NO_EFFECT = {
    "on-policy PPO uses neither": ["policy.other.eps.*", "policy.other.replay_buffer.*"],
    "pacing by lag replaces tasks and timers": [
        "env.collector_episode_num",
        "policy.collect.collector.update_policy_second",
        "policy.learn.learner.send_policy_freq",
        "policy.other.commander.*_task_space",
    ],
    "evaluations are spaced by steps": ["policy.other.commander.eval_interval"],
    "the run folder holds the exchange": ["system.path_data", "system.path_policy"],
    "Muster has its own checkpoints, logs and addresses": [
        "policy.learn.learner.hook.*",
        "policy.collect.collector.collect_print_freq",
        "system.coordinator.*",
    ],
    "DI-engine ignores them too": [
        "env.exp_name",
        "env.env_wrapper",
        "env.replay_path",
        "policy.load_path",
        "policy.learn.reparameterization",
        "policy.learn.nstep",
        "policy.learn.nstep_return",
        "policy.collect.collector_env_num",
    ],
    "PPO counts its updates in epochs": ["policy.learn.update_per_collect"],
    "Muster passes observations its own way": ["env.manager.shared_memory"],
}

_SAYS_NOTHING = [  # these name DI-engine's own classes, or repeat what the env says
    "create.*.import_names",
    "create.learner.type",
    "create.collector.type",
    "create.commander.type",
    "create.comm_*.type",
    "policy.action_space",
    "policy.model.action_space",
]

_ONLY_VALUE = {
    "policy.on_policy": True,
    "policy.priority": False,
    "policy.priority_IS_weight": False,
    "policy.multi_agent": False,
    "policy.nstep_return": False,
    "policy.transition_with_policy_data": True,
    "policy.model.norm_type": None,
    "policy.collect.unroll_len": 1,
    "policy.learn.ignore_done": False,
    "policy.learn.ppo_param_init": True,
    "policy.learn.dual_clip": None,
    "policy.learn.grad_clip_type": "clip_norm",
    "policy.learn.learner.learner_num": 1,
    "system.learner_gpu_num": 1,
    "system.communication_mode": "auto",
    "env.act_scale": True,
    "env.continuous": True,
}


class _Keys:
    """The config's values by dotted key. Each is taken once, and what is left must be accounted for."""

    def __init__(self, config: Json) -> None:
        self.left = dict(_flatten(config, ""))
        self.known = list(_ONLY_VALUE)

    def take(self, key: str, default: Any = None) -> Any:
        self.known.append(key)
        return self.left.pop(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.take(key, default)
        if not isinstance(value, int | float) or not 1 <= value < math.inf or value % 1:
            raise ConfigError(f"{_spelt(key)}: must be a whole number from 1 up, not {value!r}.")
        return int(value)

    def take_matching(self, patterns: list[str]) -> list[str]:
        """Take the keys that fit the patterns. A section that fits as a whole is named once."""
        taken = {}
        for pattern in patterns:
            for key in [key for key in self.left if fnmatchcase(key, pattern)]:
                taken[pattern.removesuffix(".*") if pattern.endswith(".*") else key] = self.left.pop(key)
        return list(taken)


def translate(main: Json, create: Json, system: Json | None = None) -> tuple[Json, list[str]]:
    """The config, and one notice that lists the keys without effect."""
    keys = _Keys(main | {"create": create, "system": system or {}})
    algorithm = str(keys.take("create.policy.type")).removesuffix("_command")
    if algorithm != "ppo":
        raise ConfigError(f"create_config.policy.type: Muster translates 'ppo' configs, not {algorithm!r}.")
    config = {
        "name": keys.take("exp_name", "run"),
        "seed": keys.take("seed", 0),
        "env": _env(keys),
        "policy": _ppo(keys),
        "stop": {"eval_return": keys.take("env.stop_value")},
        "system": {
            "collectors": keys.count("policy.collect.collector.collector_num", 1),
            "envs_per_collector": keys.count("env.collector_env_num", 8),
            "learner_device": "auto" if keys.take("policy.cuda", False) else "cpu",
        },
    }
    return config, _account_for_the_rest(keys)


def _env(keys: _Keys) -> Json:
    name, manager = keys.take("create.env.type"), keys.take("create.env_manager.type", "base")
    if name not in _ENVS:
        raise ConfigError(f"create_config.env.type: Muster translates {', '.join(_ENVS)}, not {name!r}.")
    if manager not in ("base", "subprocess"):
        raise ConfigError(f"create_config.env_manager.type: must be 'base' or 'subprocess', not {manager!r}.")
    shape = keys.take("policy.model.obs_shape")
    return _ENVS[name] | {
        "manager": "inline" if manager == "base" else "process",
        "observation_shape": [shape] if isinstance(shape, int) else shape,
        "action_size": keys.take("policy.model.action_shape"),
    }


def _ppo(keys: _Keys) -> Json:
    steps, epochs = keys.count("policy.collect.n_sample"), keys.count("policy.learn.epoch_per_collect", 10)
    batch_size = keys.count("policy.learn.batch_size", 64)
    return {
        "type": "ppo",
        "gamma": keys.take("policy.collect.discount_factor", 0.99),
        "model": _model(keys),
        "collect": {"steps": steps},
        "learn": {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": keys.take("policy.learn.learning_rate", 3e-4),
            "value_weight": keys.take("policy.learn.value_weight", 0.5),
            "entropy_weight": keys.take("policy.learn.entropy_weight", 0.0),
            "clip_ratio": keys.take("policy.learn.clip_ratio", 0.2),
            "max_grad_norm": keys.take("policy.learn.grad_clip_value", 0.5),
            "gae_lambda": keys.take("policy.collect.gae_lambda", 0.95),
            "advantage_norm": keys.take("policy.learn.adv_norm", True),
            "value_norm": keys.take("policy.learn.value_norm", True),
            "recompute_advantages": keys.take("policy.recompute_adv", True),
        },
        "eval": _evaluation(keys, steps_per_update=steps / (epochs * max(1, round(steps / batch_size)))),
    }


def _model(keys: _Keys) -> Json:
    actor, critic = (
        [keys.count(f"policy.model.{head}_head_hidden_size", 64)] * keys.count(f"policy.model.{head}_head_layer_num", 1)
        for head in ("actor", "critic")
    )
    if actor != critic:
        raise ConfigError(f"policy.model: Muster gives both heads the same layers, not {actor} and {critic}.")
    activation = keys.take("policy.model.activation", "relu")
    return {
        "hidden": keys.take("policy.model.encoder_hidden_size_list", [128, 128, 64]),
        "head_hidden": actor,
        "share_encoder": keys.take("policy.model.share_encoder", True),
        "activation": activation if isinstance(activation, str) else type(activation).__name__.lower(),
    }


def _evaluation(keys: _Keys, steps_per_update: float) -> Json:
    envs = keys.count("env.evaluator_env_num", 5)
    return {
        "envs": envs,
        "episodes": keys.count("env.n_evaluator_episode", envs * keys.count("env.evaluator_episode_num", 1)),
        "every_steps": math.ceil(keys.count("policy.eval.evaluator.eval_freq", 1000) * steps_per_update),
    }


def _account_for_the_rest(keys: _Keys) -> list[str]:
    keys.take_matching(_SAYS_NOTHING)
    lines = [
        f"  {', '.join(map(_spelt, taken))}: {reason}"
        for reason, patterns in _NO_EFFECT.items()
        if (taken := keys.take_matching(patterns))
    ]
    problems = []
    for key, value in keys.left.items():
        if key not in _ONLY_VALUE:
            close = difflib.get_close_matches(key, keys.known, n=1, cutoff=0.85)
            hint = f"Did you mean {_spelt(close[0])}?" if close else "Remove it if the run does not need it."
            problems.append(f"{_spelt(key)}: Muster cannot translate this key. {hint}")
        elif value != _ONLY_VALUE[key]:
            problems.append(f"{_spelt(key)}: Muster has nothing like {value!r}, only {_ONLY_VALUE[key]!r}.")
    if problems:
        raise ConfigError("\n".join(problems))
    return ["\n".join(["This is a DI-engine config. These keys have no effect in Muster:", *lines])] if lines else []


def _flatten(section: Json, at: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{at}{key}.")
        else:
            yield f"{at}{key}", value


def _spelt(key: str) -> str:
    """A key as the user's file has it."""
    section, _, rest = key.partition(".")
    return f"{section}_config.{rest}" if section in ("create", "system") else key
