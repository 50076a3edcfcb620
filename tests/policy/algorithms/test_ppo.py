import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.entry import train
from muster.policy import load
from muster.policy.networks.layers import ActorCritic
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Bandit, Counter
from tests.support.lessons import CHOICES, MASKED, STEPS, assert_same_state, train_on_noise
from tests.support.runs import metrics


def bandit_config(steps, action_space, pay, truncates=False, **policy):
    return dict(
        env=dict(factory=lambda: Bandit(action_space, pay, truncates)),
        policy=dict(
            type="ppo",
            model=dict(hidden=[8]),
            collect=dict(steps=64),
            learn=dict(epochs=4, learning_rate=0.02),
            eval=dict(every_steps=None),
        )
        | policy,
        stop=dict(env_steps=steps),
        system=dict(collectors=1, envs_per_collector=32),
    )


def values(folder, observations):
    snapshot = Snapshot.read(folder)
    mode, _ = ConfiguredPolicy.parse(snapshot.config["policy"]).build("collect", snapshot.spaces)
    mode.state.load(snapshot.state)
    inputs = mode.state.inputs({"observation": torch.tensor(observations)}, torch.zeros(len(observations), 0))
    return mode.state["value_normalizer"].restore(mode.state["network"](inputs)[1]).tolist()


@pytest.mark.parametrize("max_lag", [0, 1])
@pytest.mark.parametrize(
    ("action_space", "best"),
    [
        (spaces.Discrete(3, start=-1), 1),
        (spaces.MultiDiscrete([2, 3]), [1, 2]),
        (spaces.MultiBinary(3), [1, 0, 1]),
        (spaces.Box(np.float32([[0, -100]]), np.float32([[2, 100]])), [[1.5, -50]]),
    ],
    ids=["discrete", "multi-discrete", "multi-binary", "box"],
)
def test_it_finds_the_best_action_in_each_kind_of_space(tmp_path, action_space, best, max_lag):
    width = action_space.high - action_space.low if isinstance(action_space, spaces.Box) else 1

    def pay(action):
        return -np.abs((action - np.array(best)) / width).sum()

    train(bandit_config(1600, action_space, pay, max_lag=max_lag), dir=tmp_path / "run", serial=True)

    action = load(tmp_path / "run").act([1.0])
    assert action_space.contains(action)
    assert pay(action) > -0.1
    assert {row["lag"] for row in metrics(tmp_path / "run", "learn")} == {0, max_lag}


@pytest.mark.parametrize(("truncates", "ignore", "value"), [(True, False, 10), (False, False, 1), (False, True, 10)])
def test_a_truncated_episode_is_bootstrapped_and_a_terminated_one_is_not(tmp_path, truncates, ignore, value):
    learn = dict(epochs=4, learning_rate=dict(start=0.05, end=0, env_steps=6400))
    config = bandit_config(
        6400, spaces.Discrete(2), lambda _: 1, truncates, gamma=0.9, learn=learn, ignore_termination=ignore
    )
    train(config, dir=tmp_path / "run", serial=True)
    assert values(tmp_path / "run", [[1.0]]) == pytest.approx([value], rel=0.03)


def test_no_return_estimate_crosses_a_reset(tmp_path):
    """With gamma and lambda at 1, a target is the reward that is left in its episode: 3, 2 or 1."""
    config = dict(
        env=dict(factory=Counter),
        policy=dict(type="ppo", gamma=1, collect=dict(steps=60), learn=dict(gae_lambda=1), eval=dict(every_steps=None)),
        stop=dict(env_steps=60),
        system=dict(collectors=1, envs_per_collector=4),
    )
    train(config, dir=tmp_path / "run", serial=True)
    targets = Snapshot.read(tmp_path / "run").state["value_normalizer"]
    assert (targets["count"], targets["mean"], targets["variance"]) == pytest.approx((60, 2, 2 / 3))


def test_without_lag_the_objective_is_plain_ppo_and_with_lag_it_is_not(tmp_path):
    def lag_kl(max_lag):
        config = bandit_config(320, spaces.Discrete(2), lambda action: action, max_lag=max_lag)
        train(config, dir=tmp_path / str(max_lag), serial=True)
        return max(row["lag_kl"] for row in metrics(tmp_path / str(max_lag), "learn"))

    assert lag_kl(0) < 1e-9 < 1e-3 < lag_kl(1)


def test_schedules_are_sent_with_each_task_and_a_zero_rate_freezes_the_critic(tmp_path):
    learn = dict(learning_rate=dict(start=0.04, end=0, env_steps=256), critic_learning_rate=0)
    for steps in (64, 256):
        config = bandit_config(steps, spaces.Discrete(2), lambda action: action, learn=learn)
        train(config, dir=tmp_path / str(steps), serial=True)
    early, late = (Snapshot.read(tmp_path / name).state["network"] for name in ("64", "256"))

    assert [row["learning_rate"] for row in metrics(tmp_path / "256", "learn")] == [0.04, 0.03, 0.02, 0.01]
    assert {name: np.array_equal(early[name], late[name]) for name in early} == {
        name: name.startswith("critic") for name in early
    }


@pytest.mark.parametrize("model", [{}, dict(recurrent=dict(size=8))])
def test_a_pass_over_the_batch_goes_in_chunks_and_gives_the_same(model, monkeypatch):
    policy = dict(type="ppo", model=model, learn=dict(batch_size=16, epochs=2))
    whole, _ = train_on_noise(policy, MASKED, CHOICES)

    monkeypatch.setattr("muster.policy.learning.batch._CHUNK_BYTES", 0)
    outputs, forward = [], ActorCritic.forward

    def counted(network, inputs):
        outputs.append(len((result := forward(network, inputs))[1]))
        return result

    monkeypatch.setattr(ActorCritic, "forward", counted)
    assert_same_state(train_on_noise(policy, MASKED, CHOICES)[0], whole)
    assert max(outputs) <= 2 * 16 < STEPS


def test_during_the_critics_warm_up_rows_log_the_rates_that_were_used(tmp_path):
    learn = dict(epochs=1, learning_rate=0.02, critic_warmup_batches=1)
    train(bandit_config(128, spaces.Discrete(2), lambda action: action, learn=learn), dir=tmp_path / "run", serial=True)

    warm_up, later = metrics(tmp_path / "run", "learn")
    assert (warm_up["learning_rate"], warm_up["critic_learning_rate"], later["learning_rate"]) == (0, 0.02, 0.02)
