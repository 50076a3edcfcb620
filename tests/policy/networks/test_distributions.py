import pytest
import torch
from torch import distributions as reference

from muster.policy.networks.distributions import Bernoulli, Categorical, Gaussian, MultiCategorical

OUTPUTS = torch.tensor([[0.3, -1.2, 2.0, 0.5]]).expand(20_000, 4)
LOG_STD = torch.tensor([0.0, -1.0, 0.5, 0.2])

PAIRS = {
    "categorical": (Categorical(OUTPUTS), reference.Categorical(logits=OUTPUTS)),
    "multi": (
        MultiCategorical(OUTPUTS, [2, 2]),
        reference.Independent(reference.Categorical(logits=OUTPUTS.reshape(-1, 2, 2)), 1),
    ),
    "bernoulli": (Bernoulli(OUTPUTS), reference.Independent(reference.Bernoulli(logits=OUTPUTS), 1)),
    "gaussian": (Gaussian(OUTPUTS, LOG_STD), reference.Independent(reference.Normal(OUTPUTS, LOG_STD.exp()), 1)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_a_distribution_matches_torchs(name):
    ours, theirs = PAIRS[name]
    torch.manual_seed(0)
    action, their_action = ours.sample(), theirs.sample()

    torch.testing.assert_close(ours.log_prob(action), theirs.log_prob(action))
    torch.testing.assert_close(ours.entropy(), theirs.entropy())
    torch.testing.assert_close(ours.mode(), theirs.mode)
    torch.testing.assert_close(
        torch.std_mean(action.float(), 0), torch.std_mean(their_action.float(), 0), atol=0.04, rtol=0
    )
