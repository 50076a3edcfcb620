"""The one place where a gradient step is taken."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from muster.core.system.errors import ConfigError, NotFinite
from muster.policy.learning import data_parallel
from muster.policy.tape import afterwards, is_compiling, untaped
from muster.policy.tape.fused import adam_direction, choose_adam

OptimizerKind = Literal["adam", "sgd"]


class Optimizer:
    """Adam or plain descent, with gradient clipping. Each group of parameters has its own learning rate.

    The parameters are moved into one flat buffer, so clipping and the step are one operation each,
    however many layers there are. A step never waits for the device: `gradient_norm` does, once a task.
    A parameter that leaves the buffer, as when a second optimizer takes it, is copied in and out at each step.
    With several learners, the gradient is the mean over all of them. One that is NaN or infinite counts as zero.

    `max_grad_norm` scales the whole gradient down, and then `max_grad_value` clips each of its entries.
    `weight_decay` is decoupled from the gradient, as in AdamW.
    """

    def __init__(
        self,
        *groups: Iterable[nn.Parameter],
        max_grad_norm: float | None = None,
        max_grad_value: float | None = None,
        weight_decay: float = 0.0,
        betas: Sequence[float] = (0.9, 0.999),
        kind: OptimizerKind = "adam",
    ) -> None:
        listed = [(each, index) for index, group in enumerate(groups) for each in group if each.requires_grad]
        if not listed:
            raise ConfigError("policy: an Optimizer was given no parameter that requires a gradient.")
        last = {parameter: place for place, (parameter, _) in enumerate(listed)}
        self._listed = [(parameter.numel(), last[parameter] == place) for place, (parameter, _) in enumerate(listed)]
        """Each listed parameter's size, and whether this is its last mention, which is the one that counts."""
        pairs = {(group, listed[last[parameter]][1]) for parameter, group in listed}
        self._overlaps = [(first, second) for first, second in pairs if first != second]
        listed = [listed[place] for place in sorted(last.values())]
        self.steps = 0
        self._adam = choose_adam()
        self._parameters = [parameter for parameter, _ in listed]
        self._group_numbers = [group for _, group in listed]
        self._max_grad_norm, self._kind = max_grad_norm, kind
        self._max_grad_value, self._weight_decay, self._betas = max_grad_value, weight_decay, betas
        self._flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        parts = self._flat.split([parameter.numel() for parameter in self._parameters])
        self._views = [part.view_as(parameter) for parameter, part in zip(self._parameters, parts, strict=True)]
        for parameter, view in zip(self._parameters, self._views, strict=True):
            parameter.data = view
        self._addresses = list(map(Tensor.data_ptr, self._parameters))
        self._gradient = torch.zeros_like(self._flat)
        self._moments = self._flat.new_zeros(2, len(self._flat))
        self._count = self._flat.new_zeros(())
        self._whole = (self._flat, self._gradient, *self._moments)
        sizes = [sum(parameter.numel() for parameter, own in listed if own == index) for index in range(len(groups))]
        self._groups = list(zip(*(buffer.split(sizes) for buffer in self._whole), strict=True))
        self._reported_steps = 0
        self._norm_sum, self._sound_steps = self._flat.new_zeros(()), self._flat.new_zeros((), dtype=torch.int64)

    def step(self, loss: Tensor, *learning_rates: float) -> None:
        """Descend on the loss, at one rate per group, or one for all."""
        if len(learning_rates) not in (1, len(self._groups)):
            raise ValueError(f"Expected 1 or {len(self._groups)} learning rates, got {len(learning_rates)}.")
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        torch.cat([gradient.reshape(-1) for gradient in gradients], out=self._gradient)
        if data_parallel.count() > 1:
            untaped(data_parallel.average)(self._gradient)
        norm = self._gradient.dot(self._gradient).sqrt()
        if self._max_grad_norm is not None:
            self._gradient /= (norm / self._max_grad_norm).clamp(min=1)
        if self._max_grad_value is not None:
            self._gradient.clamp_(-self._max_grad_value, self._max_grad_value)
        self._count += 1
        is_finite = norm < math.inf
        self._norm_sum += torch.where(is_finite, norm, 0.0)
        self._sound_steps += is_finite
        (self._descend_in_graph if is_compiling() else self._descend)(learning_rates, is_finite)

    def _descend_in_graph(self, learning_rates: tuple[float, ...], is_finite: Tensor) -> None:
        """Take the step in operations that the compiler can join. It writes each parameter, and not their buffer."""
        direction = torch.where(is_finite, self._gradient, 0.0)
        if self._kind == "adam":
            direction = adam_direction(direction, self._whole[2], self._whole[3], self._count, self._betas)
        parts = direction.split([parameter.numel() for parameter in self._parameters])
        for parameter, part, group in zip(self._parameters, parts, self._group_numbers, strict=True):
            weights, rate = parameter.data, learning_rates[group % len(learning_rates)]
            if self._weight_decay:
                weights.mul_(1 - rate * self._weight_decay)
            weights.sub_(rate * part.view_as(weights))
        afterwards(self._count_step)(learning_rates)

    @untaped
    def _descend(self, learning_rates: tuple[float, ...], is_finite: Tensor) -> None:
        if not is_finite.is_cpu or not is_finite:  # to read the flag on a GPU would wait for it
            self._gradient.masked_fill_(~is_finite, 0)
        rates = [float(rate) for rate in learning_rates]
        groups = self._groups if len(set(rates)) > 1 else [self._whole]
        moved = self._moved()
        for weights, view in moved:
            view.copy_(weights)
        for (weights, gradient, mean, square), rate in zip(groups, rates, strict=False):
            if self._weight_decay:
                weights.mul_(1 - rate * self._weight_decay)
            if self._kind == "sgd":
                weights.sub_(gradient, alpha=rate)
            else:
                self._adam((weights, gradient, mean, square), self._count, rate, self._betas)
        for weights, view in moved:
            weights.copy_(view)
        self._count_step(learning_rates)

    def _count_step(self, rates: tuple[float, ...]) -> None:
        for first, second in self._overlaps:
            if len(rates) > 1 and float(rates[first]) != float(rates[second]):
                raise ConfigError(
                    f"policy: groups {first} and {second} of an Optimizer share a parameter, but have the rates "
                    f"{float(rates[first])} and {float(rates[second])}. List it in one group only."
                )
        self.steps += 1

    def _moved(self) -> list[tuple[Tensor, Tensor]]:
        """Return the data of each parameter that has left the flat buffer, with its place there."""
        if list(map(Tensor.data_ptr, self._parameters)) == self._addresses:
            return []
        everyone = zip(self._parameters, self._views, self._addresses, strict=True)
        return [(parameter.data, view) for parameter, view, address in everyone if parameter.data_ptr() != address]

    @property
    def unreported_steps(self) -> int:
        """The steps since the last call of `gradient_norm`."""
        return self.steps - self._reported_steps

    @property
    def skipped_steps(self) -> int:
        """How many of the `unreported_steps` had a gradient that was NaN or infinite."""
        return self.unreported_steps - int(self._sound_steps)

    def gradient_norm(self) -> float | None:
        """Return the finite gradients' mean norm before clipping, since the last call. Raise if none was finite."""
        first, self._reported_steps = self._reported_steps, self.steps
        if first == self.steps:
            return None
        norm_sum, sound_steps = float(self._norm_sum), int(self._sound_steps)
        self._norm_sum.zero_()
        self._sound_steps.zero_()
        if not sound_steps:
            raise NotFinite(f"The loss or its gradient was NaN or infinite from update {first + 1} on.")
        return norm_sum / sound_steps

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "moments": self._moments}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = self._reported_steps = state["steps"]
        self._count.fill_(self.steps)
        moments, sizes = state["moments"], [size for size, _ in self._listed]
        if moments.shape[1] == sum(sizes):  # an older checkpoint has moments for every mention of a parameter
            parts = zip(moments.split(sizes, 1), self._listed, strict=True)
            moments = torch.cat([part for part, (_, counts) in parts if counts], 1)
        self._moments.copy_(moments)
