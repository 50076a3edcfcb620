"""The calls that a recording consists of, and the tensors that they read and write."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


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

    def run_on_copies(self, reused: set[int]) -> None:
        """Call an `untaped` function with copies of the tensors at the `reused` addresses, as it may keep them."""
        copies: list[tuple[Tensor, Tensor]] = []

        def copy(tensor: Tensor) -> Tensor:
            if address_of(tensor) not in reused:
                return tensor
            copies.append((tensor, tensor.clone()))
            return copies[-1][1]

        args, kwargs = tree_map_only(Tensor, copy, (self.args, self.kwargs))
        self.function(*args, **kwargs)
        changed = [(tensor, given) for tensor, given in copies if not given.allclose(tensor, 0, 0, equal_nan=True)]
        for tensor, given in changed:
            tensor.copy_(given)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def address_of(tensor: Tensor) -> int:
    """Return the address of the tensor's storage, which all its views have in common."""
    return int(tensor.untyped_storage().data_ptr())
