"""The one place where a gradient step is taken."""

import math
from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn

from muster.core.errors import MusterError
from muster.policy import ranks
from muster.policy.tape import untaped

OptimizerKind = Literal["adam", "sgd"]


class Optimizer:
    """Adam or plain descent, with gradient clipping. Each group of parameters has its own learning rate.

    The parameters are moved into one flat buffer, so clipping and the step are one operation each,
    however many layers there are. A step never waits for the device: `gradient_norm` does, once a task.
    With several learners, the gradient is the mean over all of them.

    `max_grad_norm` scales the whole gradient down, and then `max_grad_value` clips each of its entries.
    `weight_decay` is decoupled from the gradient, as in AdamW.
    """

    def __init__(
        self,
        *groups: Iterable[nn.Parameter],
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        weight_decay: float = 0.0,
        kind: OptimizerKind = "adam",
    ) -> None:
        trained = [[parameter for parameter in group if parameter.requires_grad] for group in groups]
        self.steps = 0
        self._parameters = [parameter for group in trained for parameter in group]
        self._max_grad_norm, self._kind = max_grad_norm, kind
        self._max_grad_value, self._weight_decay = max_grad_value, weight_decay
        self._flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        views = self._flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, view in zip(self._parameters, views, strict=True):
            parameter.data = view.view_as(parameter)
        self._gradient = torch.zeros_like(self._flat)
        self._moments = self._flat.new_zeros(2, len(self._flat))
        self._count = self._flat.new_zeros(())
        self._whole = (self._flat, self._gradient, *self._moments)
        sizes = [sum(parameter.numel() for parameter in group) for group in trained]
        self._groups = list(zip(*(buffer.split(sizes) for buffer in self._whole), strict=True))
        self._reported_steps = 0
        self._norm_sum, self._sound_steps = self._flat.new_zeros(()), self._flat.new_zeros((), dtype=torch.int64)

    def step(self, loss: Tensor, *learning_rates: float) -> None:
        """Descend on the loss, at one rate per group, or one for all."""
        if len(learning_rates) not in (1, len(self._groups)):
            raise ValueError(f"Expected 1 or {len(self._groups)} learning rates, got {len(learning_rates)}.")
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        if ranks.count() > 1:
            untaped(ranks.average)(self._gradient)
        norm = self._gradient.dot(self._gradient).sqrt()
        if self._max_grad_norm is not None:
            self._gradient /= (norm / self._max_grad_norm).clamp(min=1)
        if self._max_grad_value is not None:
            self._gradient.clamp_(-self._max_grad_value, self._max_grad_value)
        self._count += 1
        self._norm_sum += norm
        self._sound_steps += self._norm_sum < math.inf
        self._descend(learning_rates)

    @untaped
    def _descend(self, learning_rates: tuple[float, ...]) -> None:
        self.steps += 1
        rates = [float(rate) for rate in learning_rates]
        groups = self._groups if len(set(rates)) > 1 else [self._whole]
        for (weights, gradient, mean, square), rate in zip(groups, rates, strict=False):
            if self._weight_decay:
                weights.mul_(1 - rate * self._weight_decay)
            if self._kind == "sgd":
                weights.sub_(gradient, alpha=rate)
                continue
            torch._fused_adam_(
                [weights], [gradient], [mean], [square], [], [self._count],
                lr=rate, beta1=0.9, beta2=0.999, weight_decay=0.0, eps=1e-5, amsgrad=False, maximize=False,
            )  # fmt: skip

    def gradient_norm(self) -> float | None:
        """The mean norm before clipping since the last call. Raises if any gradient was not finite."""
        first, self._reported_steps = self._reported_steps, self.steps
        if first == self.steps:
            return None
        norm_sum, sound_steps = float(self._norm_sum), int(self._sound_steps)
        self._norm_sum.zero_()
        self._sound_steps.zero_()
        if not math.isfinite(norm_sum):
            raise MusterError(
                f"The loss or its gradient was NaN or infinite at update {first + sound_steps + 1}. "
                "Lower the learning rate, or normalize the observations and rewards."
            )
        return norm_sum / sound_steps

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = self._reported_steps = state["steps"]
        self._count.fill_(self.steps)
        self._moments.copy_(state["moments"])
