"""The settings of a gradient step, which every algorithm with a loss has."""

from collections.abc import Iterable
from typing import Annotated

from pydantic import Field
from torch import nn

from muster.core.config.section import MAY_CHANGE, NonNegative, Positive, Section
from muster.policy.learning.optimizer import Optimizer
from muster.policy.tape import tapeable


class GradientSettings(Section):
    max_grad_norm: Annotated[Positive | None, MAY_CHANGE] = 0.5
    """The norm to which a longer gradient is scaled down."""
    max_grad_value: Annotated[Positive | None, MAY_CHANGE] = None
    """The size to which each entry of the gradient is clipped, after `max_grad_norm`."""
    weight_decay: Annotated[NonNegative, MAY_CHANGE] = 0.0
    """Each update shrinks the networks' weights by this times the learning rate, as in AdamW."""
    adam_betas: Annotated[list[Annotated[float, Field(ge=0, lt=1)]], MAY_CHANGE] = Field(
        default=[0.9, 0.999], min_length=2, max_length=2
    )
    """How slowly Adam's means of the gradient and of its square move."""

    @tapeable
    def optimizer(self, *groups: Iterable[nn.Parameter]) -> Optimizer:
        return Optimizer(
            *groups,
            max_grad_norm=self.max_grad_norm,
            max_grad_value=self.max_grad_value,
            weight_decay=self.weight_decay,
            betas=self.adam_betas,
        )
