"""What a league changes in the defaults of PPO and IMPALA."""

from dataclasses import replace

import pytest

from benchmarks.mixed_games import GAMES
from muster.entry import train
from muster.policy import load
from muster.policy.algorithms import ppo
from muster.policy.runtime.experiment import Experiment


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_self_play_settles_on_a_mixed_equilibrium(algorithm, tmp_path):
    game, arguments = GAMES["biased"]
    config = dict(
        env=dict(factory=game, kwargs=arguments),
        policy=dict(type=algorithm, eval=dict(every_steps=None)),
        league=dict(),
        stop=dict(env_steps=30_000),
        system=dict(collectors=1, envs_per_collector=256, deterministic=True),
    )
    train(config, dir=tmp_path / "run", serial=True)
    assert game(**arguments).exploitability(load(tmp_path / "run" / "final.safetensors")) < 0.2


def test_a_league_changes_only_the_keys_that_the_config_and_a_variant_leave_alone():
    class Patient(ppo.LearnSettings):
        epochs: int = 30

    class Settings(ppo.Settings):
        learn: Patient = Patient()

    policy = dict(type=replace(ppo.PPO, settings=Settings), learn=dict(entropy_weight=0))
    config = dict(env=dict(factory=GAMES["bluff"][0]), policy=policy, stop=dict(env_steps=10_000))
    alone, in_league = (Experiment.parse(config | more).policy.settings.learn for more in ({}, dict(league={})))

    assert (alone.magnet_weight, in_league.magnet_weight) == (0, 1)
    assert (in_league.epochs, in_league.entropy_weight.at(0)) == (30, 0)
