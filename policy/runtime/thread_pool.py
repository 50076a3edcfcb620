"""Keeps small work out of torch's thread pool, whose threads wait for each other on a busy machine.

`torch.set_num_threads` would not do: any thread that first used torch meanwhile would keep that count for good.
"""

import functools
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import threadpoolctl
import torch

_SMALL = 20_000_000
"""Up to this many weights times rows, one thread needs a few milliseconds at most."""


class _TorchMKL(threadpoolctl.LibController):  # type: ignore[misc]
    """The copy of MKL inside torch. It has a count of its own for each thread, once the caller has set one."""

    user_api = internal_api = "torch_mkl"
    filename_prefixes = ("libtorch_cpu",)
    check_symbols = ("MKL_Set_Num_Threads_Local",)

    def get_num_threads(self) -> Any:
        return self.dynlib.MKL_Get_Max_Threads()

    def set_num_threads(self, num_threads: int) -> None:
        self.dynlib.MKL_Set_Num_Threads_Local(num_threads)

    def get_version(self) -> None:
        return None


@functools.cache
def _pools() -> Any:
    threadpoolctl.register(_TorchMKL)
    return threadpoolctl.ThreadpoolController().select(user_api=["openmp", _TorchMKL.user_api])


def one_thread_if_small(work: int) -> AbstractContextManager[object]:
    """Return a context in which torch computes in the calling thread alone, if `work` (weights times rows) is small."""
    if work > _SMALL or torch.get_num_threads() == 1:  # this call also makes torch set the thread up, before the limit
        return nullcontext()
    limit: AbstractContextManager[object] = _pools().limit(limits=1)
    return limit
