"""Running statistics as modules, so that they travel like weights."""

import numpy as np
import torch
from torch import Tensor, nn

from muster.core.data.archive import Array, Arrays
from muster.core.data.outcomes import Statistics
from muster.core.data.spaces import Space
from muster.policy.tensors import Tensors, on_device

_LARGEST_RETURN = 4.0
"""The most that a scaled return has been so far. Categorical values reach 5, which leaves room for a better policy."""


class Normalizer(nn.Module):
    """The mean and variance of all samples so far. Before the first, it changes nothing."""

    count: Tensor
    mean: Tensor
    variance: Tensor
    scale: Tensor

    def __init__(self, shape: tuple[int, ...] = (), variance_floor: float = 1e-8) -> None:
        super().__init__()
        self._variance_floor = variance_floor
        self.register_buffer("count", torch.zeros((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(shape, dtype=torch.float64))

    def forward(self, values: Tensor) -> Tensor:
        return ((values - self.mean) / self.scale).float()

    def restore(self, normalized: Tensor) -> Tensor:
        return torch.addcmul(self.mean, normalized.double(), self.scale).float()

    def update(self, samples: Tensor) -> None:
        """Take in [n, *shape] new samples."""
        variance, mean = torch.var_mean(samples.double(), dim=0, correction=0)
        self.merge(len(samples), mean, variance)

    def merge(self, count: Tensor | int, mean: Tensor, variance: Tensor) -> None:
        """Take in other samples' statistics, by the pairwise formula of Chan, Golub and LeVeque."""
        self.count += count
        share, shift = count / self.count.double(), mean - self.mean
        self.mean += share * shift
        self.variance.copy_((1 - share) * self.variance + share * variance + share * (1 - share) * shift**2)
        self.scale.copy_(self.variance.clamp(min=self._lowest_variance()).sqrt())

    def _lowest_variance(self) -> Tensor | float:
        return self._variance_floor


class ReturnNormalizer(Normalizer):
    """Normalizes a critic's targets, whatever the size of the rewards."""

    def __init__(self) -> None:
        super().__init__(variance_floor=1e-6)

    def calibrate(self, reward: Tensor) -> bool:
        """Set the first scale from a batch's rewards, before the critic values it. Return whether its returns count.

        Returns are bootstrapped from the critic, whose first outputs are noise of about size 1. That would drown
        small rewards, and stay in the statistics for good. So it is scaled down to the first rewards that are not zero.
        """
        if self.count > 0:
            return True
        if largest := float(reward.abs().max()):
            self.scale.fill_(min(largest, 1.0))
        return largest > 0

    def _lowest_variance(self) -> Tensor:
        """Return the variance's floor, which is lower for small returns. Its root is never zero as a float32."""
        return self._variance_floor * self.mean.square().clamp(1e-60, 1)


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


class ObservationNormalizer(nn.Module):
    def __init__(self, parts: dict[str, Space], clip: float, variance_floor: float) -> None:
        super().__init__()
        self._names = list(parts)
        self._clip = clip
        self.parts = nn.ModuleList(Normalizer(space.shape, variance_floor) for space in parts.values())

    @property
    def is_fitted(self) -> bool:
        return all(normalizer.count > 0 for normalizer in self._by_name().values())

    def forward(self, observation: Tensors) -> Tensors:
        return observation | {
            name: normalizer.forward(observation[name]).clamp_(-self._clip, self._clip)
            for name, normalizer in self._by_name().items()
            if name in observation  # a central critic's state is not, when acting
        }

    def update(self, observation: Tensors) -> None:
        for name, normalizer in self._by_name().items():
            normalizer.update(observation[name])

    def merge(self, statistics: Statistics) -> None:
        for name, normalizer in self._by_name().items():
            normalizer.merge(*(torch.as_tensor(array).to(normalizer.mean.device) for array in statistics[name]))

    def statistics_of(self, observation: Arrays) -> Statistics:
        """Return the statistics that a collector sends in place of these observations."""
        parts = {name: observation[name].astype(np.float64) for name in self._names}
        return {name: [np.array(len(part)), part.mean(0), part.var(0)] for name, part in parts.items()}

    def _by_name(self) -> dict[str, Normalizer]:
        return dict(zip(self._names, self.parts, strict=True))  # type: ignore[arg-type]
