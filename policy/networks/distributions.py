"""Action distributions. `torch.distributions` does the same maths, in twice the time at RL's batch sizes.

Actions are [rows] for a Discrete space, and [rows, entries] for any other.
"""

import math
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from muster.core.data.spaces import Space
from muster.core.system.errors import ConfigError
from muster.policy.learning import data_parallel

ILLEGAL = -1e30
"""The logit of an illegal action. It is finite, so that its zero probability times it is zero."""


class Distribution(Protocol):
    def sample(self) -> Tensor: ...
    def mode(self) -> Tensor: ...
    def log_prob(self, action: Tensor) -> Tensor: ...
    def entropy(self) -> Tensor: ...


class Categorical:
    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(1)

    def sample(self) -> Tensor:
        """Sample actions: each gets an exponential waiting time at its probability, and the earliest is taken."""
        return self.log_probs.exp().div_(torch.empty_like(self.log_probs).exponential_()).argmax(1)

    def mode(self) -> Tensor:
        return self.log_probs.argmax(1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(1, action.unsqueeze(1)).squeeze(1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(1)


class MultiCategorical:
    def __init__(self, logits: Tensor, choices: list[int]) -> None:
        self._entries = [Categorical(part) for part in logits.split(choices, dim=1)]

    def sample(self) -> Tensor:
        return torch.stack([entry.sample() for entry in self._entries], 1)

    def mode(self) -> Tensor:
        return torch.stack([entry.mode() for entry in self._entries], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        return torch.stack([entry.log_prob(action[:, i]) for i, entry in enumerate(self._entries)]).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([entry.entropy() for entry in self._entries]).sum(0)


class Bernoulli:
    def __init__(self, logits: Tensor) -> None:
        self._logits = logits

    def sample(self) -> Tensor:
        return torch.bernoulli(self._logits.sigmoid())

    def mode(self) -> Tensor:
        return (self._logits > 0).float()

    def log_prob(self, action: Tensor) -> Tensor:
        return (action * self._logits - functional.softplus(self._logits)).sum(1)

    def entropy(self) -> Tensor:
        return -self.log_prob(self._logits.sigmoid())


class Gaussian:
    """A normal distribution with independent entries. `log_std` is [entries] or [rows, entries]."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self._mean, self._std = mean, log_std.exp()
        self._log_scale = log_std.sum(-1) + 0.5 * math.log(2 * math.pi) * mean.shape[1]

    def sample(self) -> Tensor:
        return torch.addcmul(self._mean, self._std, data_parallel.noise_like(self._mean))

    def squashed_sample(self) -> tuple[Tensor, Tensor]:
        """Return tanh(u) and its log-density. log(1 - tanh(u)^2) is written so that it stays finite for large u."""
        u = self.sample()
        log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))
        return u.tanh(), self.log_prob(u) - log_slope.sum(1)

    def mode(self) -> Tensor:
        return self._mean

    def log_prob(self, action: Tensor) -> Tensor:
        error = (action - self._mean) / self._std
        return -0.5 * (error * error).sum(1) - self._log_scale

    def entropy(self) -> Tensor:
        return (self._log_scale + 0.5 * self._mean.shape[1]).expand(len(self._mean))


class Mixed:
    """The distribution of a Dict or Tuple action: its independent parts' entries end to end, as floats."""

    def __init__(self, parts: list[Distribution], space: Space) -> None:
        self._parts, self._spans = parts, space.spans

    def sample(self) -> Tensor:
        return self._join([part.sample() for part in self._parts])

    def mode(self) -> Tensor:
        return self._join([part.mode() for part in self._parts])

    def log_prob(self, action: Tensor) -> Tensor:
        terms = []
        for part, (_, space, span) in zip(self._parts, self._spans, strict=True):
            own = action[:, span].long() if space.kind == "discrete" else action[:, span]
            terms.append(part.log_prob(own[:, 0] if isinstance(part, Categorical) else own))
        return torch.stack(terms).sum(0)

    def entropy(self) -> Tensor:
        return torch.stack([part.entropy() for part in self._parts]).sum(0)

    def _join(self, actions: list[Tensor]) -> Tensor:
        return torch.cat([(action.unsqueeze(1) if action.ndim == 1 else action).float() for action in actions], 1)


class DistributionHead(nn.Module):
    """Reads `inputs` numbers per row as the distribution that suits an action space."""

    def __init__(self, space: Space, initial_std: float, squash_mean: bool = False) -> None:
        super().__init__()
        if squash_mean and (space.kind != "box" or not np.isfinite(space.bounds).all()):
            raise ConfigError(
                f"policy.model.squash_mean needs Box actions with finite bounds, but the env has {space}."
            )
        self._space, self._squash_mean = space, squash_mean
        self._choices = space.choices if space.kind == "discrete" else []
        self._heads = [DistributionHead(part, initial_std) for _, part in space.parts]
        self.inputs: int = sum(head.inputs for head in self._heads) or sum(self._choices) or space.size
        if self._heads:
            self.parts = nn.ModuleList(self._heads)
        if space.kind == "box":
            self.log_std = nn.Parameter(torch.full((space.size,), math.log(initial_std)))

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Distribution:
        if self._heads:
            own = zip(self._heads, outputs.split([head.inputs for head in self._heads], dim=1), strict=True)
            return Mixed([head.forward(part, None) for head, part in own], self._space)
        if self._space.kind == "box":
            return Gaussian(outputs.tanh() if self._squash_mean else outputs, self.log_std)
        if self._space.kind == "binary":
            return Bernoulli(outputs)
        logits = outputs if mask is None else torch.where(mask, outputs, ILLEGAL)
        return MultiCategorical(logits, self._choices) if self._space.shape else Categorical(logits)
