"""A user's modules compute the same in every process, or are refused."""

import dataclasses
import random
import time

import numpy as np
import pytest
import torch
from torch import nn

from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy import Preprocessor
from muster.policy.algorithms import ppo
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.lessons import BOX, CHOICES, VECTOR, train_on_noise
from tests.support.runs import metrics, summary

ACTIONS = {"ppo": CHOICES, "impala": CHOICES, "dqn": CHOICES, "sac": BOX, "td3": BOX}


class Holds(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.held = value

    def forward(self, observation):
        self.latest = observation + torch.rand(())
        return observation


def build(mode="collect", **policy):
    policy = dict(type="ppo") | policy
    return ConfiguredPolicy.parse(policy).build(mode, Spaces.of(VECTOR, ACTIONS.get(str(policy["type"]), CHOICES), {}))[
        0
    ]


def holding(make):
    return dict(encoder=lambda: Holds(make()))


def test_a_random_matrix_in_a_plain_attribute_is_refused_before_any_step(tmp_path):
    config = dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo", model=holding(lambda: torch.randn(4, 32))))
    with pytest.raises(ConfigError, match=r"encoder\.module\.held differs.*register_buffer"):
        train(config, dir="run", serial=True)
    assert summary(tmp_path / "run")["env_steps"] == 0


def unsaved_buffer():
    module = nn.Module()
    module.register_buffer("matrix", torch.randn(2), persistent=False)
    return module


@pytest.mark.parametrize(
    ("algorithm", "make"),
    [
        ("ppo", lambda: [nn.Linear(3, 3)]),
        ("impala", lambda: {"table": np.random.default_rng().random(3)}),
        ("dqn", random.random),
        ("sac", lambda: random.sample(range(100), 5)),
        ("td3", unsaved_buffer),
        ("ppo", lambda: (lambda matrix: lambda value: value @ matrix)(torch.randn(3, 3))),
    ],
)
def test_so_is_all_else_that_differs_between_two_builds(algorithm, make):
    with pytest.raises(ConfigError, match=r"module\.held.* differs from one build to the next"):
        build(type=algorithm, model=holding(make))


class Projects(Preprocessor):
    def __init__(self, space):
        super().__init__(space)
        self.matrix = torch.randn(3, 3)

    def __call__(self, value, memory):
        return value @ self.matrix, memory


class Biased(ppo.Eval):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.bias = torch.randn(3)


def test_also_in_a_preprocessor_or_an_act_mode():
    with pytest.raises(ConfigError, match=r"Projects .*\.matrix differs"):
        build(preprocess=[dict(type=Projects)])
    with pytest.raises(ConfigError, match=r"eval mode's self\.bias differs"):
        build("eval", type=dataclasses.replace(ppo.PPO, eval=Biased))


def test_what_each_process_drew_for_itself_is_refused_with_the_first_snapshot():
    learner, collector = (build(mode, model=dict(encoder=Holds(torch.randn(3)))) for mode in ("learn", "collect"))
    with pytest.raises(ConfigError, match=r"module\.held differs between this process and the one that trained"):
        collector.state.load(learner.state.dump())


class Centres(Holds):
    def forward(self, observation):
        if self.training:
            self.held = observation.mean(0)
        return observation - self.held


@pytest.mark.parametrize("start", [torch.zeros(3), 0.0])
def test_statistics_that_learning_keeps_in_a_plain_attribute_are_refused(start):
    with pytest.raises(ConfigError, match=r"module\.held differs from what it was before learning"):
        train_on_noise(dict(type="ppo", model=dict(encoder=Centres(start))), VECTOR, CHOICES)


def test_constants_times_and_weights_that_follow_from_saved_ones_are_fine():
    def encoder():
        seeded = torch.randn(3, generator=torch.Generator().manual_seed(0))
        held = Holds([torch.arange(3.0), seeded, time.time(), "text"])
        return nn.Sequential(held, nn.utils.spectral_norm(nn.Linear(3, 3)), nn.LazyLinear(3))

    policy = dict(type="ppo", model=dict(encoder=encoder), learn=dict(epochs=1))
    build(**policy).state.load(train_on_noise(policy, VECTOR, CHOICES)[0])


class OwnDropout(nn.Module):
    def forward(self, features):
        return nn.functional.dropout(features, 0.5, self.training)


@pytest.mark.parametrize(("algorithm", "metric"), [("ppo", "lag_kl"), ("impala", "clip_fraction")])
@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.BatchNorm1d(8), OwnDropout()], ids=lambda x: type(x).__name__)
def test_without_lag_the_learner_agrees_with_the_collector(tmp_path, algorithm, metric, layer):
    policy = dict(
        type=algorithm,
        max_lag=0,
        model=dict(encoder=nn.Sequential(nn.Linear(4, 8), layer), hidden=[]),
        collect=dict(steps=32),
        learn=dict(learning_rate=0.05) | (dict(epochs=2) if algorithm == "ppo" else dict(rho_clip=1.001)),
        eval=dict(every_steps=None),
    )
    config = dict(env=dict(id="CartPole-v1"), policy=policy, stop=dict(env_steps=128), system=dict(collectors=1))
    train(config, dir="run", serial=True)
    assert [row[metric] for row in metrics(tmp_path / "run", "learn")] == pytest.approx([0] * 4, abs=1e-7)


@pytest.mark.parametrize("algorithm", ["ppo", "impala", "dqn", "sac", "td3"])
def test_a_frozen_module_stays_as_it_was_given_while_the_others_train(algorithm):
    frozen = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)).requires_grad_(False).eval()
    policy = dict(type=algorithm, model=dict(encoder=nn.Sequential(frozen, nn.BatchNorm1d(3)), hidden=[4]))
    if algorithm not in ("ppo", "impala"):
        policy |= dict(collect=dict(warmup_steps=0), learn=dict(updates_per_step=1 / 32))
    state, _ = train_on_noise(policy, VECTOR, ACTIONS[algorithm])

    arrays = [(name, array) for component in state.values() for name, array in component.items()]
    for key, given in frozen.state_dict().items():
        found = [array for name, array in arrays if name.endswith(f"module.0.{key}")]
        assert found and all(np.array_equal(array, given) for array in found)
    assert all(array > 0 for name, array in arrays if name.endswith("module.1.num_batches_tracked"))
