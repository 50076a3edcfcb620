"""DI-engine's policies as Muster's, with DI-engine's defaults. Each gives a `policy` dict and its updates per step."""

import math
from collections.abc import Callable

from muster.core.config.code import Json
from muster.core.config.di_engine.keys import Keys
from muster.core.system.errors import ConfigError

_SHORTEST_ROUND = 64
"""The fewest steps in a batch. Each costs a request and a file, so tiny ones are merged at the same replay ratio."""
_MOST_SEQUENCE_STEPS = 1_000_000
_NO_CLIP = 1e6

Translated = tuple[Json, float]


def _ppo(keys: Keys) -> Translated:
    steps, epochs = keys.count("policy.collect.n_sample"), keys.count("policy.learn.epoch_per_collect", 10)
    batch_size = keys.count("policy.learn.batch_size", 64)
    learn = _actor_critic_learn(keys, learning_rate=3e-4, entropy_weight=0.0) | {
        "epochs": epochs,
        "batch_size": batch_size,
        "clip_ratio": keys.take("policy.learn.clip_ratio", 0.2),
        "gae_lambda": keys.take("policy.collect.gae_lambda", 0.95),
        "advantage_norm": keys.take("policy.learn.adv_norm", True),
        "value_norm": keys.take("policy.learn.value_norm", True),
        "recompute_advantages": keys.take("policy.recompute_adv", True),
    }
    learn |= _clipping(keys, "grad_clip_value", "clip_norm")
    if keys.has("policy.learn.lr_scheduler.*"):  # its epochs are batches
        rate = float(learn["learning_rate"])
        learn["learning_rate"] = {
            "start": rate,
            "end": rate * keys.number("policy.learn.lr_scheduler.min_lr_lambda"),
            "env_steps": steps * keys.count("policy.learn.lr_scheduler.epoch_num"),
        }
    keys.require(
        {"policy.learn.ppo_param_init": True, "policy.learn.dual_clip": None, "policy.learn.lr_scheduler": None}
    )
    policy = _on_policy(keys, "ppo", steps, keys.take("policy.collect.discount_factor", 0.99), learn)
    if keys.take("policy.action_space", keys.take("policy.model.action_space")) == "continuous":
        policy["collect"]["initial_std"] = math.exp(-0.5)
    return policy, epochs * max(1, round(steps / batch_size)) / steps


def _a2c(keys: Keys) -> Translated:
    steps = keys.count("policy.collect.n_sample")
    batch_size = min(steps, keys.count("policy.learn.batch_size", 64))
    updates = round(steps / batch_size)
    learn = _actor_critic_learn(keys, learning_rate=1e-3, entropy_weight=0.01) | {
        "epochs": 1,
        "batch_size": batch_size,
        "adam_betas": keys.take("policy.learn.betas", [0.9, 0.999]),
        "max_grad_norm": keys.take("policy.learn.grad_norm", 0.5),
        "gae_lambda": keys.take("policy.collect.gae_lambda", 0.95),
        "advantage_norm": keys.take("policy.learn.adv_norm", keys.take("policy.learn.normalize_advantage", False)),
        "value_norm": False,
    }
    if updates > 1:  # a single update starts at a ratio of 1, where no clip acts
        learn["clip_ratio"] = _NO_CLIP
    keys.require({"policy.learn.eps": 1e-8})
    keys.ignore("DI-engine ignores them too", "policy.learn.epoch_per_collect", "policy.learn.discount_factor")
    policy = _on_policy(keys, "ppo", steps, keys.take("policy.collect.discount_factor", 0.9), learn)
    return policy | {"max_lag": 0}, updates / steps


def _impala(keys: Keys) -> Translated:
    length = keys.count("policy.unroll_len", keys.count("policy.learn.unroll_len", 32))
    steps, rho_clip = length * keys.count("policy.learn.batch_size", 16), keys.take("policy.learn.rho_clip_ratio", 1.0)
    learn = _actor_critic_learn(keys, learning_rate=5e-4, entropy_weight=1e-4) | {
        "trace_lambda": keys.take("policy.learn.lambda_", 0.95),
        "rho_clip": rho_clip,
        "trace_clip": keys.take("policy.learn.c_clip_ratio", 1.0),
        "value_norm": False,
    }
    learn |= _clipping(keys, "clip_value", None)
    keys.require({"policy.learn.rho_pg_clip_ratio": rho_clip, "policy.learn.optim": "adam"})
    keys.ignore("Muster's IMPALA learns from each batch once, with no replay", "policy.other.replay_buffer.*")
    keys.ignore("a batch is learn.batch_size sequences", "policy.collect.n_sample", "policy.collect.unroll_len")
    keys.ignore(
        "IMPALA reads these from `learn`",
        "policy.discount_factor",
        "policy.collect.discount_factor",
        "policy.collect.gae_lambda",
        "policy.nstep",
    )
    return _on_policy(keys, "impala", steps, keys.take("policy.learn.discount_factor", 0.99), learn), 1 / steps


def _clipping(keys: Keys, size_key: str, default: str | None) -> Json:
    others = [kind for kind in (None, "clip_norm", "clip_value") if kind != default]
    if (kind := keys.choice("policy.learn.grad_clip_type", default, *others)) is None:
        keys.ignore("grad_clip_type is None", f"policy.learn.{size_key}")
        return {"max_grad_norm": None}
    size = keys.take(f"policy.learn.{size_key}", 0.5)
    return {"max_grad_norm": size} if kind == "clip_norm" else {"max_grad_norm": None, "max_grad_value": size}


def _actor_critic_learn(keys: Keys, **defaults: float) -> Json:
    return {
        name: keys.number(f"policy.learn.{name}", default)
        for name, default in (defaults | {"value_weight": 0.5}).items()
    }


def _on_policy(keys: Keys, algorithm: str, steps: int, gamma: object, learn: Json) -> Json:
    keys.ignore("an on-policy algorithm uses neither", "policy.other.eps.*", "policy.other.replay_buffer.*")
    keys.ignore("each batch is learned from in one task", "policy.learn.update_per_collect")
    keys.ignore("there is no replay to fill first", "policy.random_collect_size")
    keys.require({"policy.priority": False, "policy.priority_IS_weight": False})
    keys.require({"policy.model.sigma_type": "independent", "policy.model.impala_cnn_encoder": False})
    keys.require({"policy.transition_with_policy_data": True})
    actor, critic = (_head(keys, f"{name}_head", 64) for name in ("actor", "critic"))
    model = _encoder(keys) | {"head_hidden": actor, "critic_head_hidden": None if critic == actor else critic}
    model["squash_mean"] = keys.choice("policy.model.bound_type", None, "tanh") == "tanh"
    model["share_encoder"] = keys.take("policy.model.share_encoder", True)
    return {"type": algorithm, "gamma": gamma, "model": model, "collect": {"steps": steps}, "learn": learn}


def _dqn(keys: Keys) -> Translated:
    steps, batch_size = keys.count("policy.collect.n_sample", 8), keys.count("policy.learn.batch_size", 64)
    size = keys.count("policy.other.replay_buffer.replay_buffer_size", 10_000)
    policy = _q_learning(
        keys,
        _replay(keys, steps, 3, size, batch_size, warmup_steps=batch_size),
        gamma=0.97,
        n_step=1,
        rate=1e-3,
        last_epsilon=0.1,
    )
    policy["learn"] |= _target(keys, default_rate=None)
    return policy, policy["learn"]["updates_per_step"]


def _r2d2(keys: Keys) -> Translated:
    """Translate R2D2. DI-engine counts its samples, batches and buffer in sequences, and Muster in steps."""
    length = keys.count("policy.learn_unroll_len", keys.count("policy.unroll_len", 80))
    steps = length * keys.count("policy.collect.n_sample", 32)
    batch_size = length * keys.count("policy.learn.batch_size", 64)
    size = length * keys.count("policy.other.replay_buffer.replay_buffer_size", 10_000)
    if size > _MOST_SEQUENCE_STEPS:
        keys.remarks.append(
            f"Its replay is held to {_MOST_SEQUENCE_STEPS:,} steps; policy.learn.replay.size changes that."
        )
    replay = _replay(
        keys, steps, 1, min(size, _MOST_SEQUENCE_STEPS), batch_size, warmup_steps=batch_size, prioritized=True
    )
    policy = _q_learning(keys, replay, gamma=0.997, n_step=5, rate=1e-4, last_epsilon=0.05)
    policy["model"]["recurrent"] = {"size": policy["model"]["hidden"][-1], "sequence_length": length}
    policy["model"]["recurrent"]["residual"] = keys.take("policy.model.res_link", False)
    policy["learn"] |= _target(keys, default_rate=0.001) | {
        "burn_in": keys.count("policy.burnin_step", 20, lowest=0),
        "value_rescale": keys.take("policy.learn.value_rescale", True),
    }
    keys.ignore("`env` gives the number of envs", "policy.collect.env_num", "policy.eval.env_num")
    keys.ignore(
        "the sequence length is policy.learn_unroll_len", "policy.collect.unroll_len", "policy.collect.traj_len_inf"
    )
    return policy, policy["learn"]["updates_per_step"]


def _q_learning(keys: Keys, policy: Json, gamma: float, n_step: int, rate: float, last_epsilon: float) -> Json:
    model = _encoder(keys)
    model |= {
        "head_hidden": _head(keys, "head", model["hidden"][-1]),
        "dueling": keys.take("policy.model.dueling", True),
    }
    policy["collect"]["epsilon"] = {
        "type": keys.take("policy.other.eps.type", "exp"),
        "start": keys.take("policy.other.eps.start", 0.95),
        "end": keys.take("policy.other.eps.end", last_epsilon),
        "env_steps": keys.take("policy.other.eps.decay", 10_000),
    }
    policy["learn"] |= {
        "n_step": keys.take("policy.nstep", n_step),
        "learning_rate": keys.take("policy.learn.learning_rate", rate),
        "max_grad_norm": None,
    }
    return policy | {"type": "dqn", "gamma": keys.take("policy.discount_factor", gamma), "model": model}


def _target(keys: Keys, default_rate: float | None) -> Json:
    every = keys.take("policy.learn.target_update_freq")
    if every is not None:
        keys.ignore(
            "target_update_freq moves the target", "policy.learn.target_update_theta", "policy.learn.target_theta"
        )
    rate = keys.take("policy.learn.target_update_theta", keys.take("policy.learn.target_theta", default_rate))
    if every is None and rate is not None:
        return {"target_every_updates": 1, "target_rate": rate}
    return {"target_every_updates": every or 100}


def _td3(keys: Keys, is_ddpg: bool = False) -> Translated:
    policy = _continuous(keys, size=100_000, warmup_steps=25_000, twin_critic=not is_ddpg)
    policy["collect"]["noise"] = keys.take("policy.collect.noise_sigma", 0.1)
    sigma, clip = keys.take("policy.learn.noise_sigma", 0.2), keys.take("policy.learn.noise_range.max", 0.5)
    keys.require({"policy.learn.noise_range.min": -clip})
    policy["learn"] |= {
        "learning_rate": keys.take("policy.learn.learning_rate_actor", 1e-3),
        "critic_learning_rate": keys.take("policy.learn.learning_rate_critic", 1e-3),
        "actor_every_updates": keys.take("policy.learn.actor_update_freq", 1 if is_ddpg else 2),
        "target_noise": sigma if keys.take("policy.learn.noise", not is_ddpg) else 0,
        "target_noise_clip": clip,
    }
    return policy | {"type": "td3"}, policy["learn"]["updates_per_step"]


def _sac(keys: Keys) -> Translated:
    policy = _continuous(keys, size=1_000_000, warmup_steps=10_000, twin_critic=True)
    keys.require({"policy.learn.log_space": True, "policy.learn.value_network": False})
    temperature_rate = keys.take("policy.learn.learning_rate_alpha", 3e-4)
    policy["learn"] |= {
        "learning_rate": keys.take("policy.learn.learning_rate_policy", 3e-4),
        "critic_learning_rate": keys.take("policy.learn.learning_rate_q", 3e-4),
        "temperature_learning_rate": temperature_rate if keys.take("policy.learn.auto_alpha", True) else 0,
        "initial_temperature": keys.take("policy.learn.alpha", 0.2),
        "target_entropy": keys.take("policy.learn.target_entropy"),
    }
    return policy | {"type": "sac"}, policy["learn"]["updates_per_step"]


def _discrete_sac(keys: Keys) -> Translated:
    """Translate discrete SAC, whose model has an encoder before the heads."""
    policy, ratio = _sac(keys)
    encoder = _encoder(keys)["hidden"]
    actor, critic = (encoder + _head(keys, f"{name}_head", 64) for name in ("actor", "critic"))
    policy["model"] |= {"hidden": actor, "critic_hidden": None if critic == actor else critic}
    keys.ignore("the policy's own entropy explores", "policy.other.eps.*")
    keys.ignore("DI-engine ignores them too", "policy.collect.env_num", "policy.eval.env_num")
    return policy, ratio


def _continuous(keys: Keys, size: int, warmup_steps: int, twin_critic: bool) -> Json:
    size = keys.count("policy.other.replay_buffer.replay_buffer_size", size)
    batch_size = keys.count("policy.learn.batch_size", 256)
    policy = _replay(keys, keys.count("policy.collect.n_sample", 1), 1, size, batch_size, warmup_steps)
    keys.ignore("DI-engine ignores them too", "policy.nstep", "policy.discount_factor")
    policy["learn"] |= {
        "target_rate": keys.take("policy.learn.target_theta", 0.005),
        "critics": 2 if keys.take("policy.model.twin_critic", twin_critic) else 1,
    }
    # These models have no encoder: a layer as wide as the head leads into each head.
    actor, critic = (_head(keys, f"{name}_head", 64, more_layers=1) for name in ("actor", "critic"))
    model = {"hidden": actor, "critic_hidden": None if critic == actor else critic, "activation": _activation(keys)}
    return policy | {"gamma": keys.take("policy.learn.discount_factor", 0.99), "model": model}


def _replay(
    keys: Keys, steps: int, updates: int, size: int, batch_size: int, warmup_steps: int, prioritized: bool = False
) -> Json:
    ratio = keys.count("policy.learn.update_per_collect", updates) / steps
    at = "policy.other.replay_buffer"
    buffer: Json = {"size": size, "prioritized": keys.take("policy.priority", prioritized)}
    is_weighted = keys.take("policy.priority_IS_weight", prioritized)
    if buffer["prioritized"]:
        anneal_steps = math.ceil(keys.count(f"{at}.anneal_step", 100_000) / ratio)
        beta = {"start": keys.take(f"{at}.beta", 0.4), "end": 1, "env_steps": anneal_steps}
        buffer |= {
            "priority_exponent": keys.take(f"{at}.alpha", 0.6),
            "importance_exponent": beta if is_weighted else 0,
        }
    keys.ignore("priorities are off", f"{at}.alpha", f"{at}.beta", f"{at}.anneal_step")
    keys.ignore("Muster has its own replay", f"{at}.enable_track_used_data", f"{at}.sliced", f"{at}.type")
    _check_uses(keys, f"{at}.max_use", uses=ratio * batch_size)
    keys.require({f"{at}.max_staleness": math.inf})
    warmup_steps = keys.count("policy.random_collect_size", warmup_steps, lowest=0)
    return {
        "collect": {"steps": min(max(steps, _SHORTEST_ROUND), max(1, size // 4)), "warmup_steps": warmup_steps},
        "learn": {"batch_size": batch_size, "updates_per_step": ratio, "replay": buffer},
    }


def _check_uses(keys: Keys, key: str, uses: float) -> None:
    """Refuse a limit on a step's uses that many steps would reach, as Muster's replay drops steps by age alone."""
    if (limit := keys.number(key, math.inf)) < 2 * uses:
        raise ConfigError(
            f"{key}: Muster's replay cannot drop a step after {limit} uses, and here the mean is {uses:.3g}. "
            "Remove the key, or lower policy.learn.update_per_collect."
        )
    if limit < math.inf:
        keys.remarks.append(f"{key} is not enforced: a step is used {uses:.3g} times on average, well below {limit}.")


def _encoder(keys: Keys) -> Json:
    hidden = keys.take("policy.model.encoder_hidden_size_list", [128, 128, 64])
    if not isinstance(hidden, list) or not hidden:
        raise ConfigError(f"policy.model.encoder_hidden_size_list: must be a list of sizes, not {hidden!r}.")
    return {"hidden": hidden, "activation": _activation(keys)}


def _activation(keys: Keys) -> str:
    activation = keys.take("policy.model.activation", "relu")
    return activation if isinstance(activation, str) else type(activation).__name__.lower()


def _head(keys: Keys, name: str, width: int, more_layers: int = 0) -> list[int]:
    layers = keys.count(f"policy.model.{name}_layer_num", 1, lowest=0) + more_layers
    return [keys.count(f"policy.model.{name}_hidden_size", width)] * layers


POLICIES: dict[str, Callable[[Keys], Translated]] = {
    "ppo": _ppo,
    "a2c": _a2c,
    "impala": _impala,
    "dqn": _dqn,
    "r2d2": _r2d2,
    "ddpg": lambda keys: _td3(keys, is_ddpg=True),
    "td3": _td3,
    "sac": _sac,
    "discrete_sac": _discrete_sac,
}
