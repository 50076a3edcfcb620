"""Dense layers with batch normalization and weights of unit length, which stay easy to train however long they learn.

Palenicek et al. 2026, "XQC: well-conditioned optimization accelerates deep reinforcement learning".
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from muster.policy.learning import data_parallel
from muster.policy.networks.layers import activation_named
from muster.policy.tape import untaped

_MOMENTUM, _EPSILON, _OUTPUT_GAIN = 0.05, 1e-5, 0.1


class NormalizedDense(nn.Module):
    """Hidden layers of a product without a bias, batch normalization and an activation; then a plain output layer."""

    def __init__(self, sizes: Sequence[int], activation: str = "relu") -> None:
        super().__init__()
        self._layers = [_Layer(inputs, outputs) for inputs, outputs in pairwise(sizes[:-1])]
        self.hidden = nn.ModuleList(self._layers)
        self.output = nn.Linear(sizes[-2], sizes[-1])
        self._activation = activation_named(activation)
        nn.init.orthogonal_(self.output.weight, _OUTPUT_GAIN)
        nn.init.zeros_(self.output.bias)
        normalize_weights(self)

    def forward(self, features: Tensor, in_batch: bool = False) -> Tensor:
        """Map [rows, inputs] to [rows, outputs].

        With `in_batch`, layers are normalized by the statistics of these rows, with those of all other learners, and
        the running statistics follow. Otherwise the running statistics are used, and each row is on its own.
        """
        for layer in self._layers:
            features = self._activation(layer.forward(features, in_batch))
        return functional.linear(features, self.output.weight, self.output.bias)


@torch.no_grad()
def normalize_weights(network: nn.Module) -> None:
    """Put each hidden unit's weights back to length 1, in every `NormalizedDense` of the network."""
    for layer in network.modules():
        if isinstance(layer, _Layer):
            layer.weight.div_(torch.linalg.vector_norm(layer.weight, dim=1, keepdim=True))


class _Layer(nn.Module):
    mean: Tensor
    variance: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(nn.init.orthogonal_(torch.empty(outputs, inputs)))
        self.gain, self.shift = nn.Parameter(torch.ones(outputs)), nn.Parameter(torch.zeros(outputs))
        self.register_buffer("mean", torch.zeros(outputs))
        self.register_buffer("variance", torch.ones(outputs))

    def forward(self, features: Tensor, in_batch: bool) -> Tensor:
        x = functional.linear(features, self.weight)
        if not in_batch:
            gain = self.gain * (self.variance + _EPSILON).rsqrt()
            return torch.addcmul(self.shift - gain * self.mean, x, gain)
        if data_parallel.count() == 1:
            return functional.batch_norm(x, self.mean, self.variance, self.gain, self.shift, True, _MOMENTUM, _EPSILON)
        mean = _mean_over_learners(x.mean(0))
        variance = _mean_over_learners((x - mean).square().mean(0))
        rows = len(x) / data_parallel.own_share()
        with torch.no_grad():
            self.mean.lerp_(mean, _MOMENTUM)
            self.variance.lerp_(variance * rows / (rows - 1), _MOMENTUM)
        return torch.addcmul(self.shift, x - mean, self.gain * (variance + _EPSILON).rsqrt())


class _MeanOverLearners(torch.autograd.Function):
    """Turns a mean over this learner's rows into the mean over all. The same goes for its gradient."""

    @staticmethod
    def forward(context: Any, own: Tensor) -> Tensor:
        untaped(data_parallel.average)(whole := own.clone())
        return whole

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _MeanOverLearners.forward(context, gradients[0])


_mean_over_learners: Callable[[Tensor], Tensor] = _MeanOverLearners.apply
