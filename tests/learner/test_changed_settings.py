"""A setting that a resume may change takes effect, although learn mode's attributes come from the checkpoint."""

import dataclasses

import gymnasium
import pytest
import torch

from muster.core.data.spaces import Spaces
from muster.learner.trainer import Trainer
from muster.policy import PPO
from muster.policy.runtime.experiment import Experiment

GRADIENT = dict(max_grad_norm=7.0, max_grad_value=3.0, weight_decay=0.25, adam_betas=[0.5, 0.75])


def resumed(algorithm, before, after):
    """Return the learn mode that has loaded a checkpoint made under other `learn` settings."""
    box = gymnasium.spaces.Box(-1, 1, (2,))
    spaces = Spaces.of(box, gymnasium.spaces.Discrete(2) if algorithm == "dqn" else box, {})
    trainers = []
    for learn in (before, before | after):
        config = dict(env=dict(id="CartPole-v1"), policy=dict(type=algorithm, learn=learn))
        trainers.append(Trainer(Experiment.parse(config), spaces, torch.device("cpu")))
    trainers[1].load(trainers[0].dump())
    (mode,) = trainers[1].modes.values()
    assert mode.settings.learn.weight_decay == 0.25
    return mode


def gradient_settings(optimizer):
    return [optimizer._max_grad_norm, optimizer._max_grad_value, optimizer._weight_decay, optimizer._betas]


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
def test_the_optimizer_and_the_magnet_take_new_settings(algorithm):
    mode = resumed(algorithm, dict(magnet_weight=1.0), GRADIENT | dict(magnet_rate=0.5))
    assert gradient_settings(mode.optimizer) == list(GRADIENT.values())
    assert mode.magnet._rate == 0.5


@pytest.mark.parametrize(
    ("algorithm", "optimizer", "target"),
    [("dqn", "optimizer", "target"), ("sac", "actor_optimizer", "target"), ("td3", "critic_optimizer", "target_actor")],
)
def test_the_optimizer_the_target_and_the_replay_take_new_settings(algorithm, optimizer, target):
    after = GRADIENT | dict(target_rate=0.5, n_step=3, replay=dict(size=2000))
    mode = resumed(algorithm, dict(replay=dict(size=1000)), after)
    assert gradient_settings(getattr(mode, optimizer)) == list(GRADIENT.values())
    assert getattr(mode, target)._rate == 0.5
    assert (mode.replay._ring.size, mode.replay._settings.learn.n_step) == (2000, 3)


def test_a_variants_copy_of_a_setting_follows_the_change_and_its_counter_does_not():
    class Copies(PPO.learn):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.passes = self.settings.learn.epochs
            built.append(self)
            self.calls = 2 if len(built) == 1 else 0

    built = []
    mode = resumed(dataclasses.replace(PPO, learn=Copies), dict(epochs=2), GRADIENT | dict(epochs=5))
    assert (mode.passes, mode.calls) == (5, 2)
