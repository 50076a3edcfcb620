"""Pulls a policy towards its own recent average, so that self-play settles on an equilibrium and does not circle it.

This is magnetic mirror descent (Sokota et al. 2023) with a magnet that follows the policy. The pull is zero once the
policy rests, so unlike an entropy bonus it does not move the equilibrium.
"""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from muster.core.config.section import MAY_CHANGE, NonNegative
from muster.policy.learning.batch import Batch
from muster.policy.learning.gradients import GradientSettings
from muster.policy.networks.layers import ActorCritic
from muster.policy.networks.target import Target


class MagnetSettings(GradientSettings):
    magnet_weight: NonNegative = 0.0
    """The weight of the policy's KL divergence from the magnet, its running average. It damps self-play's cycles."""
    magnet_rate: Annotated[float, Field(gt=0, le=1), MAY_CHANGE] = 0.2
    """After each batch, the magnet moves this share of the way to the policy."""


class Magnet(Target[ActorCritic]):
    @torch.no_grad()
    def log_prob(self, batch: Batch, chunk_size: int) -> Tensor:
        """Return the log-probability [steps] of each step's action under the averaged weights."""
        chunks = []
        for inputs, own in batch.chunks(chunk_size):
            distribution, _ = self.network.act(inputs)
            chunks.append(distribution.log_prob(batch.action_by_row[own]))
        return torch.cat(chunks)[batch.rows]
