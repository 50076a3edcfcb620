"""`muster check` counts its own steps, and says what a config will cost."""

import re

import pytest
from gymnasium import spaces

from muster.core.config.source import ConfigSource
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.entry.tools.check import check
from muster.entry.tools.forecast import forecast
from muster.policy.runtime.experiment import Experiment
from tests.support.metered import Metered, Slow, calls_in

BOXES = Spaces.of(spaces.Box(0, 1, (1,)), spaces.Box(0, 1, (1,)), {})


def said(stop, seconds=1.8, kind="ppo", **env):
    policy = dict(type=kind, eval=dict(episodes=5, every_steps=10_000))
    system = dict(collectors=2, envs_per_collector=10)
    experiment = Experiment.parse(dict(env=dict(id="Any-v0") | env, policy=policy, stop=stop, system=system))
    return "\n".join(forecast(experiment, BOXES, seconds, episode_steps=400))


def test_it_adds_up_the_evaluations_and_knows_which_envs_step_at_once():
    inline, processes = said(dict(env_steps=30_000)), said(dict(env_steps=30_000), manager="process")
    assert "about 1,800 ms" in inline
    assert "25 simulators at once" in inline and "38,000 steps, with 8,000 (21%)" in inline
    assert "19 h 0 min of simulator time" in inline and "7 h 30 min for training and 4 h 0 min for evaluation" in inline
    assert "under a second of simulator time" in said(dict(env_steps=30_000), seconds=1e-5)
    assert "45 min 0 s for training and 48 min 0 s for evaluation" in processes
    assert "38,000 steps, with 8,000" in said(dict(simulator_steps=38_000))
    with pytest.raises(ConfigError, match="leaves nothing for training"):
        said(dict(simulator_steps=4000))


@pytest.mark.parametrize("budget", [15_999, 16_000, 16_001, 28_000])
def test_a_budget_that_ends_on_an_evaluation_is_forecast_in_full(budget):
    assert f"up to {budget:,} steps" in said(dict(simulator_steps=budget))


def test_only_a_slow_env_gets_advice_and_only_what_it_lacks():
    assert "'efficient_sac'" in said({}) and "env.manager='process'" in said({})
    assert "slow" not in said({}, seconds=1e-4)
    assert not re.search("policy.type|env.manager", said({}, kind="efficient_sac", manager="process"))


def test_it_says_if_the_warm_up_takes_the_whole_budget():
    warned = ["will learn nothing" in said(dict(simulator_steps=n), kind="efficient_sac") for n in (5000, 5100)]
    assert warned == [True, False]


def test_a_slow_env_gets_a_shorter_check_which_still_doubts_a_key_that_it_has_not_seen(capsys, monkeypatch):
    monkeypatch.setattr("muster.entry.tools.probe._SECONDS", 0)
    monkeypatch.setattr("muster.entry.tools.check._SLOW_SECONDS", 0.02)
    env = dict(factory=Slow, max_episode_steps=10)
    assert check(ConfigSource.of(dict(env=env, policy=dict(type="ppo", constraints=dict(cots=1))))) == 0
    output, errors = capsys.readouterr()
    assert "took 25 simulator steps" in output and "had a number for 'cots'" in output and "spread over" not in errors


def test_check_reports_every_step_that_it_took(tmp_path, capsys):
    env = dict(factory=Metered, kwargs=dict(meter=str(tmp_path / "meter")))
    config = dict(env=env, policy=dict(type="efficient_dqn", constraints=dict(cost=1)), stop=dict(env_steps=5000))
    assert check(ConfigSource.of(config)) == 0
    steps, resets = calls_in(tmp_path / "meter")
    output = capsys.readouterr().out
    assert f"took {steps} simulator steps and {resets} resets" in output and "5,100 steps" in output
    assert " 1 update and" in output
