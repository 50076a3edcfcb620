"""Dict and Tuple actions that mix discrete and continuous parts."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from muster.core.data.spaces import Spaces
from muster.entry import ConfigError, export, train
from muster.policy import load
from muster.policy.networks.distributions import DistributionHead
from tests.support.envs import Bandit
from tests.support.hosting import small_config

ACTIONS = spaces.Dict(
    gear=spaces.Discrete(3, start=-1),
    arm=spaces.Tuple([spaces.Box(0, 10, (2,)), spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]),
)


def pay(action):
    angles, choices, switches = action["arm"]
    return (action["gear"] == 1) - np.abs(angles - [2, 8]).mean() / 2 + (choices == [1, 2]).mean() + switches[0]


ENV = dict(factory=lambda: Bandit(ACTIONS, pay))


@pytest.mark.parametrize(("algorithm", "learn"), [("ppo", dict(epochs=4)), ("impala", {})])
def test_every_part_is_learned_and_comes_through_load_and_onnx(algorithm, learn):
    policy = dict(type=algorithm, learn=learn | dict(learning_rate=1e-3), collect=dict(steps=128, initial_std=0.3))
    train(small_config(ENV, policy, envs=16, env_steps=4096), dir="run", serial=True)

    action = load("run").act([1])
    assert ACTIONS.contains(action) and pay(action) > 2.2
    if algorithm == "ppo":
        session = pytest.importorskip("onnxruntime").InferenceSession(export("run", "policy.onnx"))
        outputs = session.run(["action.gear", "action.arm.0", "action.arm.1"], {"observation": np.ones((1, 1), "f4")})
        for (found,), expected in zip(outputs, (action["gear"], *action["arm"]), strict=False):
            np.testing.assert_allclose(found, expected, atol=1e-5)


def test_log_probabilities_and_entropy_are_the_sums_of_torchs():
    torch.manual_seed(0)
    described = Spaces.of(spaces.Discrete(2), spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))]), {})
    outputs = torch.randn(50, 5)
    mixed = DistributionHead(described.action, 0.5).forward(outputs, None)
    choice, normal = (
        torch.distributions.Categorical(logits=outputs[:, :3]),
        torch.distributions.Normal(outputs[:, 3:], 0.5),
    )
    action = mixed.sample()
    torch.testing.assert_close(
        mixed.log_prob(action), choice.log_prob(action[:, 0]) + normal.log_prob(action[:, 1:]).sum(1)
    )
    torch.testing.assert_close(mixed.entropy(), choice.entropy() + normal.entropy().sum(1))


@pytest.mark.parametrize("algorithm", ["dqn", "sac", "td3", "es"])
def test_other_algorithms_refuse_them_by_name(algorithm):
    with pytest.raises(ConfigError, match=f"policy.type.+'{algorithm}' .*Dict\\(.*gear: Discrete"):
        train(small_config(ENV, dict(type=algorithm, learn={}, collect={})), serial=True)
