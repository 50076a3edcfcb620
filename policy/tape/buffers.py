"""Lets a tape's large intermediate results share a few buffers, which then stay in the CPU's cache."""

from collections import defaultdict

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from muster.policy.tape.calls import Call, address_of, tensors_in

_SHARED_FROM_BYTES = 2**15


def in_shared_buffers(calls: list[Call], kept: set[int]) -> dict[int, Call]:
    """Return, by place, each call that has a tensor in a shared buffer. Tensors at the `kept` addresses stay put."""
    touched = [set(map(address_of, tensors_in((call.args, call.kwargs, call.result)))) for call in calls]
    last_use = {address: place for place, addresses in enumerate(touched) for address in addresses}
    in_use: dict[int, torch.UntypedStorage] = {}
    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)

    def move(tensor: Tensor) -> Tensor:
        if (buffer := in_use.get(address_of(tensor))) is None:
            return tensor
        return tensor.new_empty(0).set_(buffer, tensor.storage_offset(), tensor.shape, tensor.stride())

    moved = {}
    for place, call in enumerate(calls):
        for storage in map(Tensor.untyped_storage, call.new_tensors):
            if storage.nbytes() >= _SHARED_FROM_BYTES and storage.data_ptr() not in kept:
                spare = free[storage.nbytes()]  # the one that was freed last is the likeliest to be cached
                in_use[storage.data_ptr()] = spare.pop() if spare else storage
        if shared := sorted(touched[place] & in_use.keys()):
            moved[place] = Call(call.function, *tree_map_only(Tensor, move, (call.args, call.kwargs, call.result)))
        for address in shared:
            if last_use[address] == place:
                free[in_use[address].nbytes()].append(in_use.pop(address))
    return moved
