"""A loaded agent's probabilities and values, and its batches of envs."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from muster.core.data.spaces import Spaces
from muster.entry import MusterError, train
from muster.policy import Agent, load
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Bandit
from tests.support.hosting import small_config
from tests.support.lessons import BOX, CHOICES, MASKED, VECTOR

REMEMBERING = dict(model=dict(recurrent=dict(size=8)), preprocess=[dict(type="stack", size=2)])


def untrained(policy, observations=VECTOR, actions=CHOICES, count=1):
    configured, described = ConfiguredPolicy.parse(policy), Spaces.of(observations, actions, {})
    state, random = configured.build("learn", described)[0].state.dump(), np.random.default_rng(0)
    for array in state["network"].values():
        array += random.normal(0, 0.3, array.shape)
    return [Agent(Snapshot(0, 0, {}, described, state), configured) for _ in range(count)]


def test_probabilities_are_those_of_sampled_actions_and_respect_the_mask():
    (agent,) = untrained(dict(type="ppo", model=dict(hidden=[4])), MASKED)
    observation = dict(observation=np.ones(3), action_mask=[1, 0, 1])
    probabilities = agent.probabilities(observation)
    agent.reset()
    drawn = agent.act_batch([observation] * 4000, deterministic=False)
    assert probabilities[1] == 0 and 0.05 < probabilities[0] < 0.95
    assert np.bincount(drawn) / 4000 == pytest.approx(probabilities, abs=0.04)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_asking_does_not_advance_the_memory(algorithm):
    asked, quiet = untrained(dict(type=algorithm) | REMEMBERING, count=2)
    for observation in np.random.default_rng(0).normal(size=(6, 3)):
        asked.value(-observation)
        assert asked.probabilities(observation).argmax() == asked.act(observation) == quiet.act(observation)
    assert asked.value(observation) == quiet.value(observation)
    quiet.reset()
    assert asked.value(observation) != quiet.value(observation)


def test_each_env_of_a_batch_has_its_own_memory():
    nested, random = spaces.Dict(arm=spaces.Tuple([VECTOR, VECTOR])), np.random.default_rng(0)
    batched, *singles = untrained(dict(type="ppo") | REMEMBERING, nested, BOX, count=4)
    for _ in range(12):
        first, second = random.normal(size=(2, 3, 3))
        batched.reset(is_new := random.random(3) < 0.3)
        for env in np.flatnonzero(is_new):
            singles[env].reset()
        expected = [single.act(dict(arm=(first[env], second[env]))) for env, single in enumerate(singles)]
        np.testing.assert_allclose(batched.act_batch(dict(arm=(first, second))), expected, atol=1e-5)
    with pytest.raises(MusterError, match="middle of 3 episodes"):
        batched.act(dict(arm=(first[0], second[0])))


def test_a_batch_fits_a_vector_env():
    envs = gymnasium.make_vec("CartPole-v1", 3)
    (agent,) = untrained(dict(type="ppo"), envs.single_observation_space, envs.single_action_space)
    assert envs.action_space.contains(agent.act_batch(envs.reset(seed=0)[0]))


REPLAY = dict(collect=dict(steps=64, warmup_steps=64), model=dict(hidden=[16]))


@pytest.mark.parametrize(
    ("policy", "actions"),
    [
        (dict(learn=dict(epochs=30, learning_rate=1e-2)), CHOICES),
        (REPLAY | dict(type="dqn", learn=dict(value_rescale=True, learning_rate=1e-2)), CHOICES),
        (REPLAY | dict(type="td3", learn=dict(batch_size=16, learning_rate=1e-2, updates_per_step=0.5)), BOX),
    ],
)
def test_a_value_is_in_the_envs_own_rewards(policy, actions):
    env = dict(factory=lambda: Bandit(actions, lambda action: 30))
    train(small_config(env, policy | dict(reward_scale=0.1), env_steps=512), dir="run", serial=True)
    assert load("run").value([1]) == pytest.approx(30, rel=0.1)


def test_what_a_policy_cannot_give_is_named():
    with pytest.raises(MusterError, match="has no critic"):
        untrained(dict(type="es"))[0].value(np.ones(3))
    with pytest.raises(MusterError, match="for Discrete actions"):
        untrained(dict(type="ppo"), actions=BOX)[0].probabilities(np.ones(3))
