"""What a recording consists of."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    """One of torch's operations, or a call of an `untaped` function, whose result is None."""

    function: Any
    args: Any
    kwargs: dict[str, Any]
    result: Any = None
    can_wait: bool = False

    @property
    def is_operation(self) -> bool:
        return isinstance(self.function, torch._ops.OpOverload)

    @property
    def new_tensors(self) -> list[Tensor]:
        """The results that are neither an argument nor a view of one."""
        given = set(map(address_of, tensors_in((self.args, self.kwargs))))
        return [tensor for tensor in tensors_in(self.result) if address_of(tensor) not in given]


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views have in common."""
    return int(tensor.untyped_storage().data_ptr())
