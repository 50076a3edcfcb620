"""`policy.init_from` takes weights only into a config under which they compute the same."""

import dataclasses
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

from muster.core.system.errors import ConfigError
from muster.policy import Decision
from muster.policy.algorithms import ppo
from tests.support.lessons import BOX, CHOICES, VECTOR, noise_lessons

NORMALIZE = dict(type="normalize")
PAIR = spaces.Dict(a=VECTOR, b=VECTOR)


class Settings(ppo.Settings):
    flip: bool = False
    note: str = ""


class Flips(ppo.Eval):
    def act(self, inputs, command):
        action = super().act(inputs, command).action
        return Decision(-action if self.settings.flip else action)


OWN = dataclasses.replace(ppo.PPO, settings=Settings, eval=Flips)


def start(old, new):
    """Both are policy sections, which may also give their `observation` and `action`. Returns both states."""
    states = []
    for policy in (old, new | dict(init_from="old.safetensors")):
        policy = dict(type=old.get("type", "ppo")) | policy
        observation, action = policy.pop("observation", VECTOR), policy.pop("action", BOX)
        trainer, lesson, _ = next(noise_lessons(policy, observation, action))
        if not states:
            next(iter(trainer._mode.state.dump().values())).popitem()[1][...] += 1
        trainer.learn(lesson, [])
        Path("old.safetensors").write_bytes(trainer.snapshot().to_bytes())
        states.append(trainer.snapshot().state)
    return states


def steps(*preprocess, **others):
    return dict(preprocess=list(preprocess)) | others


def dqn(**others):
    return dict(type="dqn", action=CHOICES) | others


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (steps(NORMALIZE), {}, r'policy\.preprocess is \["normalize"\], not \[\]'),
        ({}, steps(NORMALIZE), r"policy\.preprocess is"),
        (steps(NORMALIZE), steps(NORMALIZE | dict(clip=1)), r"policy\.preprocess\.0\.clip is 10\.0, not 1"),
        (steps(dict(type="delta")), {}, r"policy\.preprocess is"),
        (*(steps(NORMALIZE | dict(keys=[key]), observation=PAIR) for key in "ab"), r"policy\.preprocess\.0\.keys"),
        (steps(dict(type="rescale")), steps(dict(type="rescale"), observation=spaces.Box(0, 9, (3,))), "range of"),
        ({}, dict(model=dict(activation="relu")), r'policy\.model\.activation is "tanh", not "relu"'),
        ({}, dict(model=dict(share_encoder=True)), r"policy\.model\.share_encoder"),
        ({}, dict(model=dict(encoder=nn.Tanh)), r"policy\.model\.encoder"),
        ({}, dict(action=spaces.Box(-2, 2, (2,))), "other spaces: its action"),
        (dqn(), dqn(learn=dict(value_rescale=True)), r"policy\.learn\.value_rescale"),
        (dict(type="sac"), dict(type="td3"), r"policy\.type"),
        (dict(type="td3"), dict(learn=dict(critics=1)), r"policy\.learn\.critics"),
        (dict(type="es"), dict(model=dict(activation="elu")), r"policy\.model\.activation"),
        (dict(type=OWN), dict(flip=True), r"policy\.flip is false, not true"),
    ],
)
def test_a_difference_that_changes_what_the_weights_compute_is_refused_by_key(old, new, message):
    with pytest.raises(ConfigError, match=rf"policy\.init_from: .*{message}"):
        start(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({}, dict(type="impala", gamma=0.5, learn=dict(learning_rate=1))),
        (steps(NORMALIZE), steps(NORMALIZE | dict(clip=10, keys=["observation"]))),
        (dict(model=dict(recurrent={})), dict(model=dict(recurrent=dict(sequence_length=4)))),
        (dict(model=dict(encoder=nn.Tanh)), dict(model=dict(encoder="torch.nn:Tanh"))),
        (dict(type=OWN), dict(note="again", gamma=0.5)),
        ({}, dict(type=OWN)),
    ],
)
def test_other_differences_are_accepted(old, new):
    torch.testing.assert_close(*start(old, new), rtol=0, atol=0)
