"""The one place where a gradient step is taken."""

from collections.abc import Iterable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from muster.core.errors import MusterError

OptimizerKind = Literal["adam", "sgd"]


class Optimizer:
    """Adam or plain descent, with gradient clipping. Each group of parameters has its own learning rate.

    The parameters are moved into one flat buffer, so clipping and the step are one operation each,
    however many layers there are. A step never waits for the device: `gradient_norm` does, once a task.
    """

    def __init__(
        self, *groups: Iterable[nn.Parameter], max_grad_norm: float | None = None, kind: OptimizerKind = "adam"
    ) -> None:
        trained = [[parameter for parameter in group if parameter.requires_grad] for group in groups]
        self.steps = 0
        self._parameters = [parameter for group in trained for parameter in group]
        self._max_grad_norm, self._kind = max_grad_norm, kind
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
        self._norms: list[Tensor] = []

    def step(self, loss: Tensor, *learning_rates: float) -> None:
        """Descend on the loss, at one rate per group, or one for all."""
        if len(learning_rates) not in (1, len(self._groups)):
            raise ValueError(f"Expected 1 or {len(self._groups)} learning rates, got {len(learning_rates)}.")
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        norm = torch.linalg.vector_norm(self._gradient)
        self._norms.append(norm)
        if self._max_grad_norm is not None:
            self._gradient /= (norm / self._max_grad_norm).clamp_(min=1)
        groups = self._groups if len(set(learning_rates)) > 1 else [self._whole]
        for (weights, gradient, mean, square), rate in zip(groups, learning_rates, strict=False):
            if self._kind == "sgd":
                weights.sub_(gradient, alpha=rate)
                continue
            adam(
                [weights], [gradient], [mean], [square], [], [self._count.fill_(self.steps)], fused=True,
                amsgrad=False, beta1=0.9, beta2=0.999, lr=rate, weight_decay=0.0, eps=1e-5, maximize=False,
            )  # fmt: skip
        self.steps += 1

    def gradient_norm(self) -> float | None:
        """The mean norm before clipping since the last call. Raises if any gradient was not finite."""
        if not self._norms:
            return None
        norms, self._norms = torch.stack(self._norms), []
        if not (is_finite := norms.isfinite()).all():
            first = self.steps - len(norms) + int(is_finite.int().argmin()) + 1
            raise MusterError(
                f"The loss or its gradient was NaN or infinite at update {first}. "
                "Lower the learning rate, or normalize the observations and rewards."
            )
        return float(norms.mean())

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        self._moments.copy_(state["moments"])
