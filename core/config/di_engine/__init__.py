"""Translates a DI-engine config into a Muster config. Nothing outside this package knows that form."""

import math

from muster.core.config.code import Json
from muster.core.config.di_engine.envs import translate_env
from muster.core.config.di_engine.keys import Keys
from muster.core.config.di_engine.policies import POLICIES
from muster.core.system.errors import ConfigError

_NO_EFFECT = {
    "pacing replaces tasks and timers": [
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
    "`muster run --resume` continues a run": ["policy.learn.resume_training"],
    "`muster eval --video` films a policy": ["policy.eval.evaluator.render.*"],
    "system.learners is the number of ranks, which such a file leaves to its launcher": [
        "policy.multi_gpu",
        "policy.learn.multi_gpu",
        "policy.bp_update_sync",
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
    "Muster has its own env managers": [
        *(f"env.manager.{key}" for key in ("shared_memory", "reset_inplace", "context", "copy_on_get")),
        *(f"env.manager.{key}" for key in ("*_timeout", "max_retry", "retry_type", "retry_waiting_time")),
        "env.collector_batch_size",
        "env.evaluator_batch_size",
    ],
}

_LACKING = {
    "Muster learns from the env's reward, and has no reward models (GAIL, GCL, T-REX, RND)": [
        "reward_model.*",
        "create.reward_model.*",
    ],
    "Muster does not learn from an expert's episodes (SQIL, GCL)": [
        "policy.collect.model_path",
        "policy.expert_random_collect_size",
    ],
    "this file records a data set, and `muster run` trains": ["policy.collect.save_path", "policy.collect.data_type"],
    "Muster cannot read DI-engine's checkpoints": [
        "policy.learn.learner.load_path",
        "policy.learn.learner.hook.load_ckpt_before_run",
        "policy.collect.state_dict_path",
    ],
}

_SAYS_NOTHING = [  # these name DI-engine's own classes, or repeat what the env or the policy's type says
    "create.*.import_names",
    *(f"create.{part}.type" for part in ("learner", "collector", "commander", "comm_*", "replay_buffer")),
    *(f"policy.{key}" for key in ("action_space", "continuous", "on_policy")),
    *(f"policy.model.{key}" for key in ("action_space", "continuous", "actor_head_type")),
]

_ONLY_VALUE = {
    "policy.multi_agent": False,
    "policy.nstep_return": False,
    "policy.model.norm_type": None,
    "policy.reward_batch_norm": False,
    "policy.collect.unroll_len": 1,
    "policy.collect.collector_logit": False,
    "system.learner_gpu_num": 1,
    "system.communication_mode": "auto",
}


def translate(main: Json, create: Json, system: Json | None = None) -> tuple[Json, list[str]]:
    """Return the Muster config, and at most one notice that lists the keys without effect."""
    keys = Keys(main | {"create": create, "system": system or {}})
    algorithm = str(keys.take("create.policy.type")).removesuffix("_command")
    if algorithm not in POLICIES:
        raise ConfigError(f"create_config.policy.type: Muster translates {', '.join(POLICIES)}, not {algorithm!r}.")
    env, from_env = translate_env(keys)
    policy, updates_per_step = POLICIES[algorithm](keys)
    if env.get("atari"):  # all but the last of DI-engine's sizes are convolutions, and Muster has its own
        policy["model"]["hidden"] = policy["model"]["hidden"][-1:]
    eval_envs = keys.count("env.evaluator_env_num", 5)
    policy |= from_env | {"ignore_termination": keys.take("policy.learn.ignore_done", False)}
    policy["eval"] = {
        "envs": eval_envs,
        "episodes": keys.count("env.n_evaluator_episode", eval_envs * keys.count("env.evaluator_episode_num", 1)),
        "every_steps": math.ceil(keys.count("policy.eval.evaluator.eval_freq", 1000) / updates_per_step),
    }
    config = {
        "name": keys.take("exp_name", algorithm),
        "seed": keys.take("seed", 0),
        "env": env,
        "policy": policy,
        "stop": {"eval_return": keys.take("env.stop_value")},
        "system": {
            "collectors": keys.count("policy.collect.collector.collector_num", 1),
            "envs_per_collector": keys.count("env.collector_env_num", 8),
            "learners": keys.count("policy.learn.learner.learner_num", 1),
            "learner_device": "auto" if keys.take("policy.cuda", False) else "cpu",
        },
    }
    for reason, patterns in _LACKING.items():
        keys.refuse(reason, *patterns)
    keys.ignore(None, *_SAYS_NOTHING)
    for reason, patterns in _NO_EFFECT.items():
        keys.ignore(reason, *patterns)
    keys.require(_ONLY_VALUE)
    return config, keys.close()
