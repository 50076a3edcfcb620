import pytest
from torch import nn

from muster.core.config import ConfigSource
from muster.core.errors import ConfigError
from muster.entry import train
from muster.policy.experiment import Experiment


def parallel_config(**learn):
    main = dict(
        exp_name="first",
        env=dict(collector_env_num=8, evaluator_env_num=5, evaluator_episode_num=2, stop_value=195),
        policy=dict(
            model=dict(obs_shape=4, action_shape=2, activation=nn.Tanh()),
            learn=dict(batch_size=32, learning_rate=1e-3, learner=dict(send_policy_freq=1, learner_num=2)) | learn,
            collect=dict(n_sample=256, discount_factor=0.9, collector=dict(collector_num=3)),
            eval=dict(evaluator=dict(eval_freq=50)),
            other=dict(eps=dict(start=0.9, end=0.1), commander=dict(eval_interval=5)),
        ),
    )
    create = dict(env=dict(type="cartpole", import_names=["dizoo.cartpole"]), policy=dict(type="ppo_command"))
    return [main, create, dict(path_data="./data", coordinator=dict())]


def test_a_parallel_config_keeps_its_meaning():
    config = Experiment.parse(ConfigSource.of(parallel_config()).load().config).json
    env, policy, system = config["env"], config["policy"], config["system"]

    assert (env["id"], env["max_episode_steps"], env["observation_shape"]) == ("CartPole-v1", 200, [4])
    assert (system["collectors"], system["envs_per_collector"], config["stop"]["eval_return"]) == (3, 8, 195)
    assert system["learners"] == 2
    assert (policy["gamma"], policy["collect"]["steps"]) == (0.9, 256)
    assert policy["learn"].items() >= dict(epochs=10, batch_size=32, learning_rate=1e-3, value_norm=True).items()
    assert policy["model"].items() >= dict(hidden=[128, 128, 64], share_encoder=True, activation="tanh").items()
    assert policy["eval"] == dict(episodes=10, envs=5, every_steps=160)  # 50 updates, at 80 for 256 steps


def test_one_notice_lists_the_keys_without_effect():
    (notice,) = ConfigSource.of(parallel_config()).load().notices
    for key in ("policy.other.eps", "send_policy_freq", "eval_interval", "system_config.path_data"):
        assert key in notice
    assert "learning_rate" not in notice


@pytest.mark.parametrize(
    ("learn", "message"),
    [
        (dict(dual_clip=3.0), r"policy\.learn\.dual_clip: Muster has nothing like 3\.0"),
        (dict(clip_ration=0.1), r"policy\.learn\.clip_ration: .*Did you mean policy\.learn\.clip_ratio"),
        (dict(batch_size="32"), r"policy\.learn\.batch_size: must be a whole number"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_an_error(learn, message):
    with pytest.raises(ConfigError, match=message):
        ConfigSource.of(parallel_config(**learn)).load()


def two_dicts(algorithm, kind, env=None, **policy):
    main = dict(env=dict(collector_env_num=2, evaluator_env_num=1) | (env or {}), policy=policy)
    return [main, dict(env=dict(type=kind), env_manager=dict(type="base"), policy=dict(type=algorithm))]


def translated(configs):
    return Experiment.parse(ConfigSource.of(configs).load().config).json


@pytest.mark.parametrize(
    ("algorithm", "kind", "env", "policy", "updates"),
    [
        ("a2c", "acrobot", {}, dict(collect=dict(n_sample=40)), 4),
        ("impala", "mountain_car", {}, dict(unroll_len=8, learn=dict(batch_size=4)), 5),
        ("dqn", "pendulum", dict(continuous=False), dict(model=dict(action_shape=11), priority=True), 36),
        (
            "r2d2",
            "cartpole",
            {},
            dict(learn_unroll_len=8, burnin_step=2, collect=dict(n_sample=4), learn=dict(batch_size=4)),
            4,
        ),
        ("ddpg", "pendulum", {}, dict(random_collect_size=150), 10),
        (
            "td3",
            "pendulum",
            {},
            dict(random_collect_size=80, collect=dict(n_sample=8), learn=dict(ignore_done=True)),
            10,
        ),
        ("sac", "pendulum", {}, dict(random_collect_size=150, learn=dict(auto_alpha=False)), 10),
    ],
)
def test_each_policy_trains_at_the_update_rate_that_di_engine_means(algorithm, kind, env, policy, updates):
    config = ConfigSource.of(two_dicts(algorithm, kind, env, **policy)).load().config
    config["stop"], config["policy"]["eval"] = dict(env_steps=160), dict(every_steps=None)
    assert train(config, dir="run", serial=True)["updates"] == updates


def test_ddpg_is_td3_without_its_three_changes():
    learn = translated(two_dicts("ddpg", "pendulum"))["policy"]["learn"]
    assert (learn["critics"], learn["actor_every_updates"], learn["target_noise"]) == (1, 1, 0)


@pytest.mark.parametrize(
    ("kind", "env", "current", "policy"),
    [
        ("lunarlander", dict(env_id="LunarLanderContinuous-v2"), "LunarLanderContinuous-v3", {}),
        ("bipedalwalker", dict(rew_clip=True, act_scale=True), "BipedalWalker-v3", dict(reward_clip=[-10, None])),
        (
            "mujoco",
            dict(env_id="Hopper-v3", norm_obs=dict(use_norm=True)),
            "Hopper-v5",
            dict(preprocess=[dict(type="normalize", keys=None)]),
        ),
        (
            "atari",
            dict(env_id="PongNoFrameskip-v4", frame_stack=3),
            "ALE/Pong-v5",
            dict(preprocess=[dict(type="stack", keys=None, size=3)]),
        ),
    ],
)
def test_an_env_that_is_gone_runs_in_its_current_version(kind, env, current, policy):
    configs = two_dicts("ppo", kind, env, collect=dict(n_sample=64))
    config, (notice,) = translated(configs), ConfigSource.of(configs).load().notices
    assert config["env"]["id"] == current
    assert config["policy"].items() >= policy.items()
    assert ("env_id" in env) == (current in notice)
