"""With `value_norm`, the size of the rewards does not matter to PPO and IMPALA."""

import dataclasses

import numpy as np
import pytest
import torch

from muster.core.data.spaces import UNNAMED
from muster.policy.learning.maths import standardize
from tests.support.lessons import CHOICES, VECTOR, noise_lessons, of_one_agent


def learned(algorithm, reward):
    """The shared state after four batches, whose rewards are `reward(noise, version)`."""
    learn = dict(epochs=2) if algorithm == "ppo" else {}
    for trainer, lesson, (sent,) in noise_lessons(dict(type=algorithm, learn=learn), VECTOR, CHOICES):
        fragment = sent.groups[UNNAMED]
        rewards = np.float32(reward(fragment.reward, lesson.version))
        trainer.learn(lesson, [of_one_agent(dataclasses.replace(fragment, reward=rewards))])
    return trainer.snapshot().state


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
@pytest.mark.parametrize("first_rewarded", [0, 2])
@pytest.mark.parametrize(("scale", "other"), [(1, 1e-6), (1, 1e-12), (1e4, 1e6)])
def test_rewards_of_any_size_give_the_same_weights(algorithm, first_rewarded, scale, other):
    first, second = (
        learned(algorithm, lambda noise, version, by=by: by * np.sign(noise) * (version >= first_rewarded))
        for by in (scale, other)
    )
    torch.testing.assert_close(first["network"], second["network"], atol=2e-4, rtol=0)
    assert second["value_normalizer"]["scale"] / other == pytest.approx(
        first["value_normalizer"]["scale"] / scale, 1e-2
    )


@pytest.mark.parametrize("algorithm", ["ppo", "impala"])
@pytest.mark.parametrize("constant", [0, 1e-6, 1e6])
def test_equal_returns_stay_finite(algorithm, constant):
    """With gamma 0 a return is its reward."""
    for trainer, lesson, (sent,) in noise_lessons(dict(type=algorithm, gamma=0), VECTOR, CHOICES):
        fragment = sent.groups[UNNAMED]
        fragment = dataclasses.replace(fragment, reward=np.full_like(fragment.reward, constant))
        _, metrics = trainer.learn(lesson, [of_one_agent(fragment)])
        assert abs(metrics["policy_loss"]) + metrics["value_loss"] < 100
    assert trainer.snapshot().state["value_normalizer"]["scale"] > 0


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1, 1e6])
def test_standardizing_does_not_depend_on_the_scale(scale):
    assert standardize(scale * torch.tensor([1.0, 3.0])).tolist() == pytest.approx([-1, 1], rel=1e-4)
    assert not standardize(torch.full((1001,), 0.1 * scale)).any()
