"""`policy.init_from` takes weights only into a config under which they compute the same."""

import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from gymnasium import spaces
from torch import nn

from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.policy import Counters, Decision, Inputs
from muster.policy.algorithms import ppo
from muster.policy.runtime.configured import ConfiguredPolicy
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
            next(iter(trainer.modes[""].state.dump().values())).popitem()[1][...] += 1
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


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3"])
def test_a_loaded_policy_acts_from_the_first_step(algorithm):
    def spread(**policy):
        """Of the actions for one observation, by a policy that is sure of one."""
        policy = ConfiguredPolicy.parse(dict(type=algorithm, model=dict(hidden=[])) | policy)
        mode, _ = policy.build("collect", Spaces.of(VECTOR, CHOICES if algorithm == "dqn" else BOX, {}))
        head = mode.network.advantage if algorithm == "dqn" else mode.state["actor"].dense
        head.layers[0].bias.data[0] = 20
        command = policy.command(Counters(env_steps=0, version=0, steps=32))
        assert command["round_updates"] == 0
        torch.manual_seed(0)
        action = mode.act(Inputs({"observation": torch.zeros(500, 3)}, torch.zeros(500, 0)), command).action
        return action.float().reshape(500, -1)[:, 0].std()

    assert spread(init_from="old") < 0.4 < 0.5 < spread()
    if algorithm == "dqn":
        assert spread(init_from="old", collect=dict(steps=64)) < 0.4 < spread(init_from="old", collect=dict(epsilon=1))


def test_learn_mode_can_read_the_snapshot_that_it_started_from():
    class Learn(ppo.Learn):
        def learn(self, batch, command):
            return {"from": self.context.initial_snapshot().version}

        def __init__(self, settings, spaces, state):
            super().__init__(settings, spaces, state)
            self.context = state.context

    for trainer, lesson, fragments in noise_lessons(dict(type="ppo", learn=dict(epochs=1)), VECTOR, BOX):
        trainer.learn(lesson, fragments)
    Path("old.safetensors").write_bytes(trainer.snapshot().to_bytes())
    policy = dict(type=dataclasses.replace(ppo.PPO, learn=Learn), init_from="old.safetensors")
    trainer, lesson, fragments = next(noise_lessons(policy, VECTOR, BOX))
    assert trainer.learn(lesson, fragments)[1] == {"from": 3}
    trainer.load(trainer.dump())


@pytest.mark.parametrize("algorithm", ["sac", "td3"])
def test_weights_from_before_the_torso_still_load(algorithm):
    policy, pictures = dict(type=algorithm, model=dict(hidden=[4])), spaces.Box(0, 255, (16, 16), "uint8")
    trainer, *_ = next(noise_lessons(policy, pictures, BOX))
    state = copy.deepcopy(trainer.dump())
    stored = [*state["shared"].values(), *(part for name, part in state["private"].items() if "target" in name)]
    for arrays in stored:
        for key in [key for key in arrays if "torso." in key]:
            arrays[key.replace("torso.", "")] = arrays.pop(key) * 0 + 7
    trainer.load(state)
    assert (trainer.snapshot().state["critics"]["torso.encoder.parts.0.layers.0.weight"] == 7).all()
