"""Whole episodes: each ends, a seed gives one, and `info` is summed up as its label says."""

import json

import numpy as np
import pytest

from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.entry.tools.evaluate import evaluate
from muster.entry.tools.probe import probe
from muster.policy.algorithms import es
from tests.support.envs import Counter, Global
from tests.support.hosting import answer, factory_for, open_envs, small_config
from tests.support.runs import metrics

ES = dict(type="es", collect=dict(population=4), learn={})


def evaluated(episodes=2, **keys):
    return dict(eval=dict(episodes=episodes, every_steps=10**6) | keys)


@pytest.fixture
def endless(monkeypatch):
    monkeypatch.setattr("muster.worker.env_factory.DEFAULT_EPISODE_STEPS", 50)
    return dict(factory=Counter, kwargs=dict(lengths=(10**9,)))


def test_an_evaluation_episode_that_never_ends_is_cut_counted_and_announced(endless, tmp_path):
    config = small_config(endless, evaluated())
    result = train(config, dir="run", serial=True)
    assert (result.best_eval_return, result.cut_eval_episodes) == (50, 4), "two of them in the last evaluation"
    assert "policy.eval.max_episode_steps" in result.warnings[0]

    scores = evaluate(tmp_path / "run", ConfigSource.of(config), 3, 0, changes={"policy.eval.max_episode_steps": 7})
    assert (scores["lengths"], scores["cut_episodes"]) == ([7, 7, 7], 3)
    assert "were cut" in scores["warnings"][0]


@pytest.mark.parametrize("policy", [{}, ES])
def test_training_that_waits_for_episodes_cuts_endless_ones(endless, policy):
    result = train(small_config(endless, policy) | dict(stop=dict(episodes=4)), serial=True)
    assert result.stop_reason == "episodes"
    assert "env.max_episode_steps" in result.warnings[0]


@pytest.mark.parametrize(("name", "count"), [("Blackjack-v1", 1), ("CartPole-v1", 0)])
def test_check_warns_of_an_env_without_a_time_limit(name, count, tmp_path):
    warnings = probe(factory_for(id=name), tmp_path).warnings.values()
    assert sum("no time limit" in warning for warning in warnings) == count


def test_a_seed_gives_one_episode_though_the_env_draws_from_the_global_generators(tmp_path):
    config = small_config(dict(factory=Global), evaluated(6, every_steps=64))
    train(config, dir="run", serial=True)
    first, second = metrics(tmp_path / "run", "eval")
    assert first["returns"] == second["returns"] and len(set(first["returns"])) == 6

    for changes in ({"policy.eval.envs": 1}, {"policy.eval.envs": 4}, {"env.manager": "process"}):
        again = evaluate(tmp_path / "run", ConfigSource.of(config), 6, first["seeds"][0], changes=changes)
        assert again["returns"] == first["returns"]


@pytest.mark.parametrize("manager", ["inline", "process"])
def test_envs_that_seed_the_global_generators_are_no_clones(manager):
    with open_envs(3, factory=Global, manager=manager) as envs:
        assert len(np.unique(answer(envs).resets.observation["observation"])) == 3


class Succeeding(Counter):
    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"is_success": self.t == self.length, "robot": {"speed": self.t}}


@pytest.mark.parametrize("policy", [dict(collect=dict(steps=40)), ES])
def test_info_has_a_mean_over_steps_and_one_of_last_values_in_both_kinds_of_row(policy, tmp_path):
    env = dict(factory=Succeeding, kwargs=dict(lengths=(10,)), info_keys=["is_success", "robot.speed", "is_sucess"])
    result = train(small_config(env, policy | evaluated(), env_steps=40), dir="run", serial=True)

    expected = {"info/is_success": 0.1, "final/is_success": 1, "info/robot.speed": 5.5, "final/robot.speed": 10}
    for kind, prefix in (("learn", ""), ("eval", "eval_")):
        (row,) = metrics(tmp_path / "run", kind)
        assert {name: row[prefix + name] for name in expected} == pytest.approx(expected)
    (warning,) = result.warnings
    assert "'is_sucess'" in warning and "is_success, robot.speed" in warning


def test_the_seed_of_an_es_episode_is_not_that_of_its_noise(tmp_path):
    class Noting(Counter):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    seeds = []
    es.noise.cache_clear()
    train(small_config(dict(factory=lambda slot: Noting(slot)), ES, env_steps=12), serial=True)
    assert seeds[-4::2] == seeds[-3::2]  # a mirrored pair plays one episode
    misses = es.noise.cache_info().misses
    es.noise(seeds[-1], 8)
    assert es.noise.cache_info().misses == misses + 1


def test_eval_shows_how_the_config_file_differs_and_applies_a_change_when_told(tmp_path, muster):
    config = small_config(dict(factory=Counter, kwargs=dict(lengths=(3,))))
    train(config, dir="run", serial=True)
    other = ConfigSource.of(config).changed({"env.kwargs.lengths": (5,)})

    scores = evaluate(tmp_path / "run", other, 1, 0)
    assert scores["returns"] == [3]
    assert "--set 'env.kwargs.lengths=(5,)'" in scores["warnings"][0]
    with pytest.raises(ConfigError, match=r"policy\.gamma"):
        evaluate(tmp_path / "run", other, 1, 0, changes={"policy.gamma": 0.5})

    (tmp_path / "task.py").write_text("config = dict(env=dict(factory='tests.support.envs:Counter'))")
    output = muster("eval", "run", "--config=task.py", "--set=env.kwargs.lengths=(5,)", "--json").finish()
    assert json.loads(output.splitlines()[0])["mean_return"] == 5
