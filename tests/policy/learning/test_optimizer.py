import copy

import pytest
import torch
from torch import nn

from muster.core.data.spaces import Spaces
from muster.core.system.errors import MusterError
from muster.policy import tape
from muster.policy.learning.optimizer import Optimizer
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.lessons import CHOICES, VECTOR


@pytest.mark.parametrize("rates", [(1e-2, 1e-2), (1e-2, 1e-3)])
def test_steps_match_torchs_adam_with_clipping(rates):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours[0].parameters(), ours[2].parameters(), max_grad_norm=0.1)
    groups = [dict(params=layer.parameters(), lr=rate) for layer, rate in zip(theirs[::2], rates, strict=True)]
    reference, norms = torch.optim.Adam(groups, eps=1e-5), []

    for inputs in torch.randn(20, 8, 3):
        optimizer.step(ours(inputs).square().mean(), *rates)
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        norms.append(nn.utils.clip_grad_norm_(theirs.parameters(), 0.1).item())
        reference.step()

    assert min(norms) < 0.1 < max(norms)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert optimizer.gradient_norm() == pytest.approx(sum(norms) / 20, rel=1e-4)


def test_a_nan_gradient_is_skipped_and_only_a_lesson_without_a_finite_one_fails():
    layer = nn.Linear(1, 1, bias=False)
    optimizer, start = Optimizer(layer.parameters(), kind="sgd"), layer.weight.item()
    for value in (1.0, float("nan"), 3.0):
        optimizer.step(layer(torch.tensor([value])).sum(), 0.1)
    assert (optimizer.skipped_steps, optimizer.gradient_norm()) == (1, 2)
    optimizer.step(layer(torch.tensor([float("inf")])).sum(), 0.1)
    with pytest.raises(MusterError, match="NaN or infinite from update 4 on"):
        optimizer.gradient_norm()
    assert layer.weight.item() == pytest.approx(start - 0.4)


def test_steps_match_torchs_adamw_with_clipped_entries_on_a_tape():
    torch.manual_seed(0)
    ours = nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(ours.parameters(), max_grad_value=0.2, weight_decay=0.5)
    reference = torch.optim.AdamW(theirs.parameters(), lr=0.01, eps=1e-5, weight_decay=0.5)
    mode, _ = ConfiguredPolicy.parse(dict(type="ppo")).build("learn", Spaces.of(VECTOR, CHOICES, {}))
    step = tape.taped(mode, lambda inputs: optimizer.step(ours(inputs).square().mean(), 0.01))

    for inputs in torch.randn(20, 8, 3):
        step(inputs)
        reference.zero_grad()
        theirs(inputs).square().mean().backward()
        nn.utils.clip_grad_value_(theirs.parameters(), 0.2)
        reference.step()

    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_two_optimizers_both_train_a_parameter_that_they_share():
    weight = nn.Parameter(torch.zeros(2))
    first, second = Optimizer([weight], kind="sgd"), Optimizer([weight], kind="sgd")
    for _ in range(2):
        first.step(weight[0], 1.0)
        second.step(weight[1], 3.0)
    assert weight.tolist() == [-2, -6]


def test_a_parameter_whose_data_is_moved_as_by_cudnn_goes_on_learning():
    weight = nn.Parameter(torch.zeros(1))
    optimizer = Optimizer([weight], kind="sgd")
    with torch.no_grad():
        weight.set_(torch.ones(1))
    optimizer.step(weight.sum(), 3.0)
    assert weight.item() == -2


def test_a_parameter_in_two_groups_takes_one_step_and_cannot_have_two_rates():
    weight, other = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))
    optimizer = Optimizer([weight, other], [weight], kind="sgd")
    optimizer.step((weight + other).sum(), 1.0, 1.0)
    assert (weight.item(), other.item()) == (-1, -1)
    with pytest.raises(MusterError, match="groups 0 and 1 of an Optimizer share a parameter"):
        optimizer.step((weight + other).sum(), 1.0, 2.0)
