"""Preprocessing: its values, its state per env, and its way into a stored policy."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy import Preprocessor, Space, load
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver
from muster.worker.slot import Slot
from tests.support.envs import Bandit
from tests.support.hosting import small_config
from tests.support.probes import ECHO
from tests.support.puzzles import Examiner, stacked_deltas
from tests.support.runs import metrics

STACKED_DELTAS = [dict(type="delta", join=True), dict(type="stack", size=3)]
LENGTHS = (3, 5, 7, 11)


class RunningSum(Preprocessor):
    def __init__(self, space, decay=1.0):
        super().__init__(Space.box(space.shape))
        self.decay = decay

    def start(self, first):
        return torch.zeros_like(first)

    def __call__(self, value, memory):
        total = self.decay * memory + value
        return total, total


def actor_for(steps, space, mode="eval", envs=1, policy="ppo", action=None):
    configured = ConfiguredPolicy.parse(dict(type=policy, preprocess=steps))
    return Driver(configured, mode, Spaces.of(space, action or spaces.Discrete(2), {}), envs)


def processed(steps, space, episode):
    actor = actor_for(steps, space)
    return [
        actor.observe(np.array([0]), {"observation": np.array([raw], space.dtype)}, first=t == 0)["observation"][0]
        for t, raw in enumerate(episode)
    ]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([dict(type="delta")], [[0, 0], [-200, 55], [51, 0]]),
        ([dict(type="delta", join=True)], [[200, 200, 0, 0], [0, 255, -200, 55], [51, 255, 51, 0]]),
        ([dict(type="stack", size=2)], [[[200, 200], [200, 200]], [[200, 200], [0, 255]], [[0, 255], [51, 255]]]),
        ([dict(type="select", indices=[1, 0])], [[200, 200], [255, 0], [255, 51]]),
        ([dict(type="rescale")], [[145 / 255, 145 / 255], [-1, 1], [-0.6, 1]]),
        ([dict(type="delta"), dict(type="rescale")], [[0, 0], [-200 / 255, 55 / 255], [0.2, 0]]),
        (
            [dict(type="rescale"), dict(type=RunningSum, decay=0.0), dict(type="select", indices=[-1])],
            [[145 / 255], [1], [1]],
        ),
    ],
)
def test_each_step_gives_the_values_worked_out_by_hand(steps, expected):
    bytes_of_ram = spaces.Box(0, 255, (2,), np.uint8)
    np.testing.assert_allclose(processed(steps, bytes_of_ram, [[200, 200], [0, 255], [51, 255]]), expected, atol=1e-6)


@pytest.mark.parametrize("mode", ["collect", "eval"])
def test_envs_that_answer_in_any_order_each_get_their_own_history(mode):
    rng, unbounded = np.random.default_rng(0), (-np.inf, np.inf)
    actor = actor_for(STACKED_DELTAS, spaces.Box(*unbounded, (3,)), mode, 4, ECHO, spaces.Box(*unbounded, (3, 6)))
    histories = [[] for _ in LENGTHS]

    for _ in range(100):
        ready = rng.permutation(4)[: rng.integers(1, 5)]
        for env in ready:
            if len(histories[env]) > LENGTHS[env]:
                histories[env] = []
            histories[env].append(rng.normal(size=3).astype(np.float32))
        is_first = np.array([len(histories[env]) == 1 for env in ready])
        for first in set(is_first):
            envs = ready[is_first == first]
            actor.observe(envs, {"observation": np.stack([histories[env][-1] for env in envs])}, first=first)

        assert np.array_equal(actor.act(ready, {}).env_action, [stacked_deltas(histories[env]) for env in ready])


def test_collecting_learning_evaluating_and_a_loaded_policy_all_see_the_reference(tmp_path):
    """The env pays only for an action that equals its own reference, and the policy echoes what it sees."""
    examiner = dict(lengths=LENGTHS, step_seconds=(0.007, 0.001, 0.004, 0))
    config = small_config(dict(factory=Examiner, kwargs=examiner, manager="process"), envs=4, env_steps=300)
    config["policy"] = dict(type=ECHO, preprocess=STACKED_DELTAS, eval=dict(episodes=6, envs=2))

    train(config, dir="run", serial=True)

    learned, (evaluation,) = metrics(tmp_path / "run", "learn"), metrics(tmp_path / "run", "eval")
    assert [row["stored_error"] for row in learned] == [0] * 6
    assert {row["episode_return"] - row["episode_length"] for row in learned if "episode_return" in row} == {0}
    assert evaluation["eval_return"] == evaluation["eval_length"] >= 3

    agent, env = load("run", config=config), Examiner(Slot(9, 0, 0, tmp_path, "eval"), lengths=[5])
    for _ in range(2):
        agent.reset()
        observation, _ = env.reset()
        for _ in range(5):
            observation, reward, *_ = env.step(agent.act(observation))
            assert reward == 1


def test_your_own_preprocessor_keeps_state_and_a_stored_policy_takes_it_only_from_a_config():
    config = small_config(dict(factory=lambda: Bandit(spaces.Box(-np.inf, np.inf, (1,)), np.sum)), env_steps=50)
    config["policy"] = dict(type=ECHO, preprocess=[dict(type=RunningSum, decay=0.5)], eval=dict(every_steps=None))
    train(config, dir="run", serial=True)

    agent = load("run", config=config)
    assert [agent.act([value])[0] for value in (8, 0, 1)] == [8, 4, 3]
    with pytest.raises(ConfigError, match=r"policy\.preprocess\.0\.type is your own code"):
        load("run", config=dict(policy=dict(type=ECHO)))


@pytest.mark.parametrize(
    ("shaping", "learned_reward"),
    [
        (dict(reward_scale=0.5), -20),
        (dict(reward_clip=[-1, None]), -1),
        (dict(reward_scale=2, reward_clip=[-50, 1]), -50),
    ],
)
def test_rewards_are_shaped_for_learning_and_reported_raw(tmp_path, shaping, learned_reward):
    env = dict(factory=lambda: Bandit(spaces.Box(-1, 1, (1,)), lambda action: -40))
    config = small_config(env, env_steps=50) | dict(policy=dict(type=ECHO, **shaping))

    result = train(config, dir="run", serial=True)

    (row,) = metrics(tmp_path / "run", "learn")
    assert (row["learned_reward"], row["episode_return"], result.best_eval_return) == (learned_reward, -40, -40)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([dict(type="deltafier")], r"preprocess.0.type: 'deltafier' is not one of delta, stack"),
        ([dict(type="stack", sise=2)], r"preprocess.0.sise: unknown key. Did you mean 'size'"),
        ([dict(type="normalize"), dict(type="delta")], r"preprocess.0: put normalize last"),
        ([dict(type="rescale")], r"preprocess.0: on 'speed', it needs finite bounds"),
        ([dict(type="select", indices=[2])], r"indices \[2\] do not fit the shape \(2,\)"),
        ([dict(type="delta", keys=["sped"])], r"preprocess.0.keys: the observation has no 'sped' \(gear: Discrete"),
        ([dict(type="normalize", keys=["gear"])], r"only Box parts can be normalized"),
        ([dict(type="select", keys=["gear"]), dict(type="delta")], r"preprocess.1: it suits no part"),
        ([dict(type=RunningSum, rate=1)], r"RunningSum\(space, ...\) got an unexpected keyword argument 'rate'"),
        ([dict(type=np.log)], r"is not a subclass of muster.policy.Preprocessor"),
    ],
)
def test_a_step_that_cannot_work_is_refused_with_its_place(steps, message):
    with pytest.raises(ConfigError, match=message):
        actor_for(steps, spaces.Dict(speed=spaces.Box(0, np.inf, (2,)), gear=spaces.Discrete(3)))
