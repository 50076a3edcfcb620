"""Values as distributions over fixed bins."""

import torch
from torch import Tensor, nn

from muster.policy.learning.maths import project

LIMIT = 5.0
"""The bins reach from minus this to this. `ReturnScale` keeps the returns within them."""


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
