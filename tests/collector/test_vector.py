"""`env.manager="vector"`: every stored step is one that the env made, in every autoreset mode."""

import dataclasses
import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.vector import SyncVectorEnv

from muster.core.data.fragment import End, Fragment
from muster.core.system.errors import ConfigError, MusterError
from muster.entry import evaluate, train
from muster.policy import PPO
from muster.policy.runtime.snapshot import Snapshot
from tests.support.hosting import small_config
from tests.support.spy import seen_batches, spy_policy
from tests.support.vector_envs import Counting, InTorch, length_of

ROWS = 7  # which does not divide a batch

needs_declared_modes = pytest.mark.skipif(not hasattr(gymnasium.vector, "AutoresetMode"), reason="Gymnasium 1.0")


def counting(factory=Counting, **kwargs):
    return dict(factory=factory, manager="vector", kwargs=kwargs)


def checked_steps(folder, limit=5):
    """[row, episode, step] of each stored step."""
    seen = []
    for batch in seen_batches(folder):
        shown = batch.observation["observation"]
        before, after = shown[batch.rows], shown[batch.rows + 1]
        assert (after[:, :3] == before[:, :3] + [0, 0, 1]).all(), "a step joins two episodes"
        assert (after[:, 3] == batch.action).all() and (batch.reward == after[:, 2]).all()
        assert (batch.action != before[:, 2] % 3).all(), "the mask was not that of its observation"
        row, episode, step, _ = shown[batch.first_rows + batch.length].T
        ends = [(step == length_of(row, episode)) & (episode % 2 == 0), step == length_of(row, episode).clip(max=limit)]
        assert (batch.end == np.select(ends, [End.TERMINATED, End.TRUNCATED], End.CUT)).all()
        seen += before[:, :3].tolist()
    return seen


@pytest.mark.parametrize(
    "env",
    [
        counting(mode="NextStep"),
        counting(mode="SameStep"),
        counting(mode="SameStep", dense=True),
        counting(mode="Disabled"),
        counting(InTorch, mode="NextStep"),
        counting(InTorch, mode="Disabled"),
    ],
    ids=str,
)
def test_no_step_joins_two_episodes_and_none_is_lost_or_doubled(env, tmp_path):
    policy = spy_policy(tmp_path / "spy", max_lag=0, eval=dict(episodes=2, every_steps=1000))
    summary = train(small_config(env | dict(info_keys=["step"]), policy, ROWS, 256), dir="run", serial=True)

    seen = checked_steps(tmp_path / "spy")
    assert len(seen) == summary["env_steps"] == 256
    for row in range(ROWS):
        own = sorted(step[1:] for step in seen if step[0] == row)
        whole = [[episode, step] for episode in range(1, 99) for step in range(length_of(row, episode))]
        assert own == whole[: len(own)]
    assert not summary["warnings"]
    for row in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()):
        prefix = "eval_" if row["kind"] == "eval" else ""
        assert row[f"{prefix}final/step"] == pytest.approx(row[f"{prefix or 'episode_'}length"])


@needs_declared_modes
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_gymnasiums_own_vector_env_gives_the_steps_of_the_single_one(mode, tmp_path):
    def factory(num_envs):
        return SyncVectorEnv([lambda: gymnasium.make("CartPole-v1")] * num_envs, autoreset_mode=mode)

    train(small_config(dict(factory=factory, manager="vector"), spy_policy(tmp_path / "spy"), 3, 192), serial=True)
    assert_cartpole(Fragment.join(seen_batches(tmp_path / "spy")))


@needs_declared_modes
def test_an_ids_batched_version_trains_in_processes_and_evaluates(tmp_path):
    policy = spy_policy(tmp_path / "spy", eval=dict(episodes=3))
    config = small_config(dict(id="CartPole-v1", manager="vector", max_episode_steps=15), policy, 5, 256)
    train(config, dir="run")

    assert_cartpole(batch := Fragment.join(seen_batches(tmp_path / "spy")))
    assert End.TRUNCATED in batch.end and batch.length.max() <= 15
    assert evaluate("run", 4, config=config)["returns"] == evaluate("run", 4, config=config)["returns"]


def assert_cartpole(batch):
    plain, observations = gymnasium.make("CartPole-v1").unwrapped, batch.observation["observation"]
    for step, row in enumerate(batch.rows):
        plain.reset()
        plain.state = observations[row].astype(float)
        after, reward, terminated, _, _ = plain.step(int(batch.action[step]))
        assert observations[row + 1] == pytest.approx(after, abs=1e-5)
        assert (batch.reward[step], batch.terminated[step]) == (reward, terminated)
    assert End.TERMINATED in batch.end


def test_a_limit_cuts_rows_where_they_can_be_reset(tmp_path):
    env = counting(mode="Disabled") | dict(max_episode_steps=2)
    train(small_config(env, spy_policy(tmp_path / "spy"), ROWS), serial=True)
    assert max(step for _, _, step in checked_steps(tmp_path / "spy", limit=2)) == 1


@pytest.mark.parametrize("fault", ["fails_at", "nan_at"])
def test_a_failure_restarts_the_whole_env_and_cuts_its_episodes(fault, tmp_path):
    summary = train(small_config(counting(**{fault: 16}), spy_policy(tmp_path / "spy"), ROWS), serial=True)
    assert (summary["env_restarts"], len(checked_steps(tmp_path / "spy"))) == (1, 128)

    with pytest.raises(MusterError, match=r"(?s)(solver diverged|in row 6, its 'reward' is NaN).*failed 3 times"):
        train(small_config(counting(**{fault: 2}), envs=ROWS), serial=True)


def test_controls_reach_the_env_before_its_first_step(tmp_path):
    train(small_config(counting() | dict(controls=dict(bonus=10)), spy_policy(tmp_path / "spy"), ROWS), serial=True)
    assert min(batch.reward.min() for batch in seen_batches(tmp_path / "spy")) == 11


@needs_declared_modes
def test_a_deterministic_run_repeats():
    config = small_config(
        dict(id="CartPole-v1", manager="vector"), dict(type="dqn", learn={}, collect=dict(warmup_steps=0)), 5, 384
    )
    config["system"]["deterministic"] = True
    for name in "ab":
        train(config, dir=name, serial=True)
    first, second = (Snapshot.read(Path(name)).state["network"] for name in "ab")
    assert all((first[key] == second[key]).all() for key in first)


@pytest.mark.parametrize(
    ("env", "policy", "words"),
    [
        (counting(declared=""), {}, r"metadata\['autoreset_mode'\] is ''"),
        (counting(mode="SameStep", declared="NextStep"), {}, "gives final_obs"),
        (counting(mode="NextStep", declared="SameStep"), {}, "info has no 'final_obs'"),
        (counting() | dict(max_episode_steps=2), {}, "env.max_episode_steps: this vector env resets its own rows"),
        (counting(lambda: Counting(2)), {}, "unexpected keyword argument 'num_envs'"),
        (counting(lambda num_envs: Counting(3)), {}, "num_envs=2, and gave 3"),
        (counting(lambda num_envs: gymnasium.make("CartPole-v1")), {}, "has no single_observation_space"),
        (counting(num_envs=4), {}, "num_envs is system.envs_per_collector"),
        (counting(), dict(collect=dict(steps=1)), "cannot go with more envs in a collector than policy.collect.steps"),
        (dict(id="Pendulum-v1", manager="vector"), {}, "It has no batched version"),
        (dict(factory=lambda: gymnasium.make_vec("CartPole-v1", 2)), {}, "set env.manager='vector'"),
    ],
)
def test_what_cannot_be_right_is_refused(env, policy, words):
    with pytest.raises(ConfigError, match=words):
        train(small_config(env, policy), serial=True)


def test_batches_that_run_over_have_minibatches_of_few_sizes_and_each_step_in_every_epoch():
    sizes = set()

    class Noting(PPO.learn):
        def learn(self, batch, command):
            parts = [columns["step"] for _, columns in batch.minibatches(1024, step=torch.arange(batch.steps))]
            assert set(torch.cat(parts).tolist()) == set(range(batch.steps)) and len(parts) == 2
            sizes.update((batch.steps, len(part)) for part in parts)
            return {}

    policy = dict(type=dataclasses.replace(PPO, learn=Noting), collect=dict(steps=2048))
    train(small_config(dict(id="CartPole-v1", manager="vector"), policy, envs=32, env_steps=16_500), serial=True)
    assert len({steps for steps, _ in sizes}) > 4 > len({size for _, size in sizes})
