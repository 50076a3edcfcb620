"""Values as distributions over fixed bins, and the scale of rewards that keeps the returns within those bins."""

import torch
from torch import Tensor, nn

from muster.core.data.archive import Array
from muster.policy.learning.maths import project
from muster.policy.observations.normalizers import Normalizer
from muster.policy.tensors import on_device

LIMIT = 5.0
"""The bins reach from minus this to this."""
_LARGEST_RETURN = 4.0
"""The size to which the largest return so far is scaled at most. The rest is room for a better policy's values."""


class CategoricalValue(nn.Module):
    """Reads a critic's outputs [..., bins] as the logits of a return. Its loss is a cross-entropy, of any scale."""

    atoms: Tensor
    prior: Tensor
    """Logits to add to a critic's outputs, so that it starts near 0. A wide start is slow to shrink."""

    def __init__(self, bins: int) -> None:
        super().__init__()
        self.register_buffer("atoms", torch.linspace(-LIMIT, LIMIT, bins), persistent=False)
        self.register_buffer("prior", -2 * self.atoms.abs(), persistent=False)

    def mean(self, logits: Tensor) -> Tensor:
        return (logits.softmax(-1) * self.atoms).sum(-1)

    def target(self, next_logits: Tensor, reward: Tensor, discount: Tensor) -> Tensor:
        """Return the probabilities [rows, bins] of reward + discount * the next return. Those two are [rows]."""
        values = torch.addcmul(reward.unsqueeze(1), discount.unsqueeze(1), self.atoms)
        return project(values, next_logits.softmax(1), -LIMIT, LIMIT)

    def loss(self, logits: Tensor, target: Tensor) -> Tensor:
        return -(target * logits.log_softmax(-1)).sum(-1)

    def error(self, logits: Tensor, target: Tensor) -> Tensor:
        """Return the difference of the means, for a prioritized replay."""
        return self.mean(logits.detach()) - (target * self.atoms).sum(-1)


class ReturnScale(nn.Module):
    """Divides rewards by the deviation of the discounted returns, or by more if the largest would not fit the bins."""

    largest: Tensor
    divisor: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.returns = Normalizer(variance_floor=0)
        self.register_buffer("largest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("divisor", torch.ones(()))

    def update(self, sampled: Array) -> None:
        """Take in some discounted returns, such as `replay.survey().returns`."""
        returns = on_device(sampled, self.divisor.device)
        self.returns.update(returns)
        self.largest.copy_(self.largest.maximum(returns.abs().max()))
        divisor = self.returns.scale.maximum(self.largest / _LARGEST_RETURN).float()
        self.divisor.copy_(torch.where(divisor > 0, divisor, 1))

    def forward(self, reward: Tensor) -> Tensor:
        return reward / self.divisor
