"""Other libraries' wrappers and vector envs: what is refused, and what is read as they mean it."""

from functools import partial

import gymnasium
import pytest
from gymnasium import wrappers

from muster.entry import ConfigError, train
from tests.support.counting import Count
from tests.support.hosting import small_config
from tests.support.runs import metrics


def buried():
    return wrappers.TimeLimit(wrappers.NormalizeObservation(Count()), 9)


class Holder(Count):
    def __init__(self):
        self._inner = wrappers.NormalizeReward(Count())


def vector(num_envs, make=Count, mode="NextStep"):
    return gymnasium.vector.SyncVectorEnv([make] * num_envs, autoreset_mode=mode)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (dict(factory=Count, wrappers=[wrappers.NormalizeReward]), "NormalizeReward .*reward_scale"),
        (dict(factory=buried), "NormalizeObservation .*policy.preprocess"),
        (dict(factory=Holder), "NormalizeReward"),
        (dict(factory=partial(vector, make=buried), manager="vector"), "NormalizeObservation"),
        (dict(factory=vector, manager="vector", wrappers=[wrappers.vector.NormalizeReward]), "NormalizeReward"),
    ],
)
def test_running_statistics_are_refused_at_any_depth(env, words):
    with pytest.raises(ConfigError, match=words):
        train(small_config(env), serial=True)


def test_a_vector_env_on_jax_is_refused():
    class FunctionalJaxVectorEnv(gymnasium.vector.VectorWrapper):
        """JAX need not be installed: the class is known by its name."""

    env = dict(factory=lambda num_envs: FunctionalJaxVectorEnv(vector(num_envs)), manager="vector")
    with pytest.raises(ConfigError, match="all rows stand still while one resets"):
        train(small_config(env), serial=True)


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_nested_info_key_counts_only_in_the_rows_that_have_it(mode, tmp_path):
    class Ends(gymnasium.vector.VectorWrapper):
        """Like the vector `RecordEpisodeStatistics`, it masks only the outer key, and adds it to the outer `info`."""

        def step(self, actions):
            *answer, info = super().step(actions)
            ended = answer[2] | answer[3]
            return *answer, info | {"episode": {"seven": 7.0 * ended}, "_episode": ended}

    env = dict(factory=partial(vector, mode=mode), manager="vector", wrappers=[Ends], info_keys=["episode.seven"])
    train(small_config(env, dict(eval=dict(episodes=2)), envs=4), dir="run", serial=True)
    assert {row["info/episode.seven"] for row in metrics(tmp_path / "run", "learn")} == {7}
    assert {row["eval_final/episode.seven"] for row in metrics(tmp_path / "run", "eval")} == {7}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_action_masks_method_of_a_vector_envs_rows_is_obeyed(mode):
    class Masked(Count):
        def action_masks(self):
            return [self.steps % 2 == 0, self.steps % 2 == 1]

        def step(self, action):
            assert action == self.steps % 2
            return super().step(action)

    env = dict(factory=partial(vector, make=Masked, mode=mode), manager="vector")
    result = train(small_config(env, dict(eval=dict(episodes=2))), serial=True)
    assert result.best_version and not result.env_restarts


def test_a_time_limit_reaches_a_vector_env_whose_id_names_a_module(tmp_path):
    env = dict(id="gymnasium.envs.classic_control:CartPole-v1", manager="vector", max_episode_steps=5)
    train(small_config(env), dir="run", serial=True)
    assert {row["episode_length"] for row in metrics(tmp_path / "run", "learn")} == {5}


def test_only_a_factory_that_takes_a_slot_is_given_ports(monkeypatch):
    monkeypatch.setattr("muster.collector.env_set.free_port", lambda taken: pytest.fail("it looked for a port"))
    assert train(small_config(dict(factory=Count)), serial=True).env_steps == 128
