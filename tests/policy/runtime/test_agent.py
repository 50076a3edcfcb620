"""A loaded agent's probabilities and values, its batches of envs, bad readings and threads."""

import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import gymnasium
import numpy as np
import psutil
import pytest
import torch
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
    torch.manual_seed(0)
    configured, described = ConfiguredPolicy.parse(policy), Spaces.of(observations, actions, {})
    state, random = configured.build("learn", described)[0].state.dump(), np.random.default_rng(0)
    networks = (state[name] for name in ("network", "actor", "critics") if name in state)
    for array in (array for network in networks for name, array in network.items() if "running" not in name):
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


@pytest.mark.parametrize(
    ("part", "reading", "words"),
    [
        ("wide", [0, np.nan], r"'wide'\[1\] of env 1 is nan"),
        ("wide", [-np.inf, 0], "is -inf"),
        ("wide", [1e300, 0], r"is 1e\+300"),
        ("narrow", [0, 0, 1e300], r"'narrow'\[2\] of env 1 is inf"),
        ("gears", [2, 0], r"'gears'\[0\] of env 1 is 2"),
        ("gears", [0, -1], "is -1"),
        ("gears", [np.nan, 0], "holds nan"),
    ],
)
def test_a_bad_reading_is_named_and_moves_no_envs_memory(part, reading, words):
    parts = dict(wide=spaces.Box(-1, 1, (2,), np.float64), narrow=VECTOR, gears=spaces.MultiDiscrete([2, 3]))
    disturbed, calm = untrained(dict(type="ppo") | REMEMBERING, spaces.Dict(parts), BOX, count=2)
    for step in range(3):
        sound = dict(wide=[step, 1e19], narrow=[-step, 0, 1], gears=[1, step])  # a Box may leave its bounds
        with pytest.raises(MusterError, match=words):
            disturbed.act_batch([sound, sound | {part: reading}])
        np.testing.assert_array_equal(disturbed.act_batch([sound] * 2), calm.act_batch([sound] * 2))


@pytest.mark.parametrize("algorithm", ["ppo", "sac", "efficient_sac"])
def test_exploring_and_not_share_the_memory_and_only_exploring_draws_random_numbers(algorithm):
    mixed, plain = untrained(dict(type=algorithm) | REMEMBERING, actions=BOX, count=2)
    for step, observation in enumerate(np.random.default_rng(0).normal(size=(6, 3))):
        generator = torch.get_rng_state()
        expected = plain.act(observation)
        assert torch.equal(generator, torch.get_rng_state())
        assert (mixed.act(observation, deterministic=step > 2) == expected).all() == (step > 2)


@pytest.mark.parametrize("stacked", ["sensor", "secret"])
def test_only_value_asks_for_the_parts_that_only_critics_see(stacked):
    policy = dict(type="ppo", model=dict(critic_only=["secret"]), preprocess=[dict(type="stack", keys=[stacked])])
    blind, seeing = untrained(policy, spaces.Dict(sensor=VECTOR, secret=VECTOR), count=2)
    for sensor, secret in np.random.default_rng(0).normal(size=(4, 2, 3)):
        whole, measured = dict(sensor=sensor, secret=secret), dict(sensor=sensor)
        assert (blind.probabilities(measured) == seeing.probabilities(whole)).all()
        assert blind.act(measured | dict(secret=[np.nan] * 3) if secret[0] > 0 else measured) == seeing.act(whole)
    assert seeing.value(whole) != seeing.value(whole | dict(secret=-secret))
    with pytest.raises(MusterError, match=r"only critics see, \['secret'\]"):
        seeing.value(measured)
    if stacked == "secret":
        with pytest.raises(MusterError, match="needs the history"):
            blind.value(whole)
        for agent in (blind, seeing):
            agent.reset()
            agent.act(whole)
    assert blind.value(whole) == seeing.value(whole)


def test_threads_that_share_an_agent_each_get_their_own_action_and_it_can_be_copied(request):
    (agent,) = untrained(dict(type="ppo", model=dict(hidden=[4])), actions=BOX)
    observations = np.random.default_rng(0).normal(size=(1000, 3))
    expected = pickle.loads(pickle.dumps(copy.deepcopy(agent))).act_batch(observations)
    request.addfinalizer(partial(sys.setswitchinterval, sys.getswitchinterval()))
    sys.setswitchinterval(1e-6)
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_allclose(list(pool.map(agent.act, observations)), expected, atol=1e-5)


def in_new_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.skipif(sys.platform != "linux", reason="counts on OpenMP to start a pool for each thread that needs one")
def test_small_work_starts_no_thread_pool_and_every_thread_keeps_its_torch_settings(request):
    (agent,) = untrained(dict(type="ppo", model=dict(hidden=[256, 256], recurrent=dict(size=32))), actions=BOX)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    counts = []

    class Watched(list):
        def __iter__(self):
            counts.append((torch.get_num_threads(), in_new_thread(torch.get_num_threads)))
            return super().__iter__()

    def starts_threads(observations):
        before, settings = {thread.id for thread in psutil.Process().threads()}, torch.__config__.parallel_info()
        agent.reset()
        agent.act_batch(observations)
        assert torch.__config__.parallel_info() == settings
        return bool({thread.id for thread in psutil.Process().threads()} - before)

    assert not in_new_thread(lambda: starts_threads([[0, 0, 0]] * 16))
    assert in_new_thread(lambda: starts_threads([[0, 0, 0]] * 200)), "large work still gets the caller's threads"
    starts_threads(Watched([[0, 0, 0]]))
    assert counts == [(1, 2)], "a thread that first uses torch during a call must not inherit the limit"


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
