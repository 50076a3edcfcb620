import sys
import zipfile

import pytest
from torch import nn

from benchmarks import di_engine
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy.runtime.experiment import Experiment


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
    assert policy["eval"].items() >= dict(episodes=10, envs=5, every_steps=160).items()  # 50 updates, at 80 a batch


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


BATCH = dict(collect=dict(n_sample=128))


@pytest.mark.parametrize(
    ("algorithm", "given", "expected"),
    [
        ("ppo", dict(learn=dict(grad_clip_type=None)), dict(learn=dict(max_grad_norm=None, max_grad_value=None))),
        (
            "ppo",
            dict(learn=dict(grad_clip_type="clip_value", grad_clip_value=2)),
            dict(learn=dict(max_grad_norm=None, max_grad_value=2)),
        ),
        (
            "ppo",
            dict(learn=dict(learning_rate=0.5, lr_scheduler=dict(epoch_num=10, min_lr_lambda=0.25))),
            dict(learn=dict(learning_rate=dict(start=0.5, end=0.125, env_steps=1280, type="linear"))),
        ),
        (
            "ppo",
            dict(action_space="continuous", model=dict(bound_type="tanh", actor_head_layer_num=0)),
            dict(
                model=dict(squash_mean=True, head_hidden=[], critic_head_hidden=[64]),
                collect=dict(initial_std=pytest.approx(0.6065, abs=1e-4)),
            ),
        ),
        ("a2c", dict(learn=dict(betas=(0, 0.99))), dict(learn=dict(adam_betas=[0, 0.99], batch_size=64, epochs=1))),
        ("impala", {}, dict(learn=dict(max_grad_norm=None))),
        ("impala", dict(learn=dict(grad_clip_type="clip_norm", clip_value=5)), dict(learn=dict(max_grad_norm=5))),
        ("r2d2", {}, dict(collect=dict(epsilon=dict(end=0.05)), model=dict(recurrent=dict(residual=False)))),
        ("r2d2", dict(model=dict(res_link=True)), dict(model=dict(recurrent=dict(residual=True)))),
        ("td3", {}, dict(learn=dict(replay=dict(size=100_000)))),
        ("sac", {}, dict(learn=dict(replay=dict(size=1_000_000)))),
        ("sac", dict(model=dict(critic_head_hidden_size=9)), dict(model=dict(hidden=[64, 64], critic_hidden=[9, 9]))),
    ],
)
def test_keys_and_defaults_keep_their_meaning(algorithm, given, expected):
    def part(actual, wanted):
        return {key: part(actual[key], wanted[key]) for key in wanted} if isinstance(wanted, dict) else actual

    assert part(translated(two_dicts(algorithm, "pendulum", **BATCH, **given))["policy"], expected) == expected


@pytest.mark.parametrize(
    ("algorithm", "env", "policy", "said"),
    [
        ("ppo", dict(manager=dict(reset_inplace=True)), {}, "env.manager.reset_inplace"),
        ("ppo", dict(env_id="Hopper-v3"), {}, "is Pendulum-v1 whatever env.env_id says"),
        ("ppo", {}, dict(learn=dict(resume_training=True)), "policy.learn.resume_training: `muster run --resume`"),
        ("ppo", {}, dict(multi_gpu=True), "policy.multi_gpu: system.learners"),
        ("a2c", {}, dict(learn=dict(epoch_per_collect=10)), "policy.learn.epoch_per_collect: DI-engine ignores"),
        ("impala", {}, dict(random_collect_size=500), "policy.random_collect_size"),
        ("impala", {}, dict(learn=dict(clip_value=5)), "policy.learn.clip_value: grad_clip_type is None"),
        ("ddpg", {}, dict(other=dict(replay_buffer=dict(max_use=16))), "max_use is not enforced: a step is used 2 "),
    ],
)
def test_a_key_that_leaves_the_algorithm_as_it_is_goes_in_the_notice(algorithm, env, policy, said):
    (notice,) = ConfigSource.of(two_dicts(algorithm, "pendulum", env, **BATCH, **policy)).load().notices
    assert said in notice


@pytest.mark.parametrize(
    ("algorithm", "policy", "message"),
    [
        ("ppo", dict(learn=dict(grad_clip_type="clip_momentum")), "grad_clip_type: Muster has nothing like"),
        (
            "ppo",
            dict(learn=dict(learner=dict(hook=dict(load_ckpt_before_run="a")))),
            "load_ckpt_before_run: Muster can",
        ),
        ("impala", dict(learn=dict(optim="rmsprop")), "optim: Muster has nothing like 'rmsprop'"),
        ("ddpg", dict(other=dict(replay_buffer=dict(max_use=1))), "max_use: Muster's replay cannot drop a step"),
    ],
)
def test_a_key_that_changes_the_algorithm_is_refused(algorithm, policy, message):
    with pytest.raises(ConfigError, match=message):
        translated(two_dicts(algorithm, "pendulum", **BATCH, **policy))


def test_the_survey_of_stock_configs_counts_what_passes_and_gives_each_refusal(tmp_path, monkeypatch, capsys):
    def file(algorithm, shape=4, **more):
        main = dict(policy=dict(model=dict(obs_shape=shape), collect=dict(n_sample=32))) | more
        create = f"dict(env=dict(type='cartpole'), policy=dict(type={algorithm!r}))"
        return f"main_config = {main!r}\ncreate_config = {create}\n"

    with zipfile.ZipFile(tmp_path / "stock.whl", "w") as wheel:
        wheel.writestr("zoo/plain.py", file("ppo"))
        wheel.writestr("zoo/curious.py", file("ppo", reward_model=dict(learning_rate=0.1, batch_size=8)))
        wheel.writestr("zoo/misfit.py", file("ppo", shape=5))
        wheel.writestr("zoo/other.py", file("c51"))
    monkeypatch.setattr(sys, "argv", ["di_engine", str(tmp_path / "stock.whl"), "--how", "serial"])

    assert di_engine.main() == 1
    output = capsys.readouterr().out
    assert "Of 3 files, 1 passed, 1 refused, 1 failed." in output
    assert output.count("reward_model: Muster learns from the env's reward") == 1
