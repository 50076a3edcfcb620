"""What an env gives is taken as it is, or refused by name."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from muster.core.system.errors import ConfigError, Fatal, MusterError
from muster.entry import train
from tests.support.envs import Consuming, Given
from tests.support.hosting import answer, first_episode, open_envs, small_config

MANAGERS = ["inline", "process"]


def one_step(manager="inline", **kwargs):
    with open_envs(factory=Given, kwargs=kwargs, max_failures=1, manager=manager) as envs:
        return first_episode(envs)[0]


@pytest.mark.parametrize(
    ("space", "value"),
    [
        (spaces.Box(0, 255, (2,), np.uint8), [0.5, 0.25]),
        (spaces.Box(0, 255, (2,), np.uint8), [300, 1]),
        (spaces.Box(0, 255, (2,), np.uint8), [-1, 1]),
        (spaces.Box(-9, 9, (2,), np.int32), [np.nan, 1]),
        (spaces.Discrete(5), 1.5),
        (spaces.MultiBinary(2), [0.5, 1]),
    ],
)
def test_a_value_that_its_declared_type_would_change_is_refused(space, value):
    with pytest.raises(Fatal, match=r"'observation' holds .* would turn into"):
        one_step(space=space, observation=np.array(value))


@pytest.mark.parametrize(("dtype", "value"), [(np.uint8, [3.0, 255.0]), (np.float32, [0.1, 0.2])])
def test_whole_floats_and_float64_are_taken(dtype, value):
    step = one_step(space=spaces.Box(0, 255, (2,), dtype), observation=np.array(value))
    assert step.observation["observation"].tolist() == [np.array(value, dtype).tolist()]


@pytest.mark.parametrize("manager", MANAGERS)
@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        (dict(reward=None), "'reward' that is None, not one number"),
        (dict(reward=np.ones(2)), r"'reward' that is an array of shape \(2,\).*not one number"),
        (dict(info=[1]), "an info that is a list, .* not a dict"),
    ],
)
def test_a_wrong_field_is_named_with_what_was_given_and_what_is_wanted(kwargs, words, manager):
    with pytest.raises(Fatal, match=words):
        one_step(manager, **kwargs)


def test_a_vector_env_is_refused_as_one():
    with pytest.raises(ConfigError, match="vector env"):
        open_envs(factory=lambda: gymnasium.make_vec("CartPole-v1", 2))


class Picky(gymnasium.Env):
    """Only the action that it shows is legal."""

    observation_space = action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.legal = int(self.np_random.integers(3))
        return self.legal, {}

    def action_masks(self):
        return np.arange(3) == self.legal

    def step(self, action):
        assert action == self.legal
        return self.reset()[0], 1.0, self.np_random.random() < 0.2, False, {}


@pytest.mark.parametrize("algorithm", [dict(), dict(type="dqn", learn={})])
def test_an_action_masks_method_is_the_mask_also_under_a_wrapper(algorithm):
    env = dict(factory=lambda: gymnasium.wrappers.TimeLimit(Picky(), 20), max_failures=1)
    result = train(small_config(env, algorithm | dict(eval=dict(episodes=2, every_steps=64))), serial=True)
    assert (result.env_steps, result.env_restarts) == (128, 0)


@pytest.mark.parametrize("indices", [[0, 2], [0, 1, 2]])
def test_a_mask_of_indices_is_refused(indices):
    listing = type("Listing", (Picky,), {"action_masks": lambda self: indices})
    with pytest.raises(Fatal, match="not the indices of the legal ones"):
        open_envs(factory=listing, max_failures=1)


class Corridor(gymnasium.Env):
    """Its goal shows 5, which is outside its space. Most episodes time out before that."""

    observation_space, action_space = spaces.Discrete(5), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.place = self.steps = 0
        return 0, {}

    def step(self, action):
        self.place, self.steps = max(0, self.place + 2 * action - 1), self.steps + 1
        return self.place, float(self.place == 5), self.place == 5, self.steps == 8, {}


def test_failures_that_keep_coming_fail_the_run_whatever_lies_between():
    with pytest.raises(MusterError, match=r"(?s)is 5, which is outside Discrete\(5\).*failed 3 times"):
        train(small_config(dict(factory=Corridor), env_steps=20_000), serial=True)


def test_a_failure_is_in_the_last_lines_of_a_run_that_ends_well(capsys):
    result = train(small_config(dict(factory=Corridor, max_failures=1000), env_steps=1024), serial=True)
    assert result.env_restarts
    assert f"Warning: Env failures: {result.env_restarts}." in capsys.readouterr().out.splitlines()[-2]


@pytest.mark.parametrize("manager", MANAGERS)
def test_each_env_gets_its_own_copy_of_the_kwargs(manager):
    jobs = dict(queue=[1, 2, 3])
    with open_envs(2, factory=Consuming, kwargs=dict(jobs=jobs), manager=manager) as envs:
        assert answer(envs).resets.observation["observation"].tolist() == [3, 3]
    assert jobs == dict(queue=[1, 2, 3])
