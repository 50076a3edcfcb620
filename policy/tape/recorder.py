"""Makes a tape, by calling a function once and noting each operation that torch dispatches."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from muster.core.data.archive import Array
from muster.core.system.packages import is_built_in
from muster.policy.tape import _recording
from muster.policy.tape.buffers import in_shared_buffers
from muster.policy.tape.calls import Call, address_of, tensors_in
from muster.policy.tape.kernels import NotTapeable, perform, steps_for
from muster.policy.tape.numpy_kernels import Step

_REFUSED = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class Recording(TorchDispatchMode):
    """One call of a function, as the operations that it dispatched. A subclass can play them."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any, *, for_compiler: bool = False) -> None:
        """Record one call. Even if that raises, all tensors and torch's random state are left as they were."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.for_compiler = for_compiler
        self.calls: list[Call] = []
        self._steps: list[Step] = []
        self._inputs: list[Array] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        """Each storage that the function has touched and a copy from before, by address."""
        args, kwargs = tree_map(self._make_input, (args, kwargs))
        _recording.tape, random_state = self, torch.get_rng_state()
        hook = register_optimizer_step_pre_hook(_refuse_optimizer)
        try:  # inference mode would hide what composite operations do
            with np.errstate(all="ignore"), torch.inference_mode(False), _Reads() as reads, self:
                result = function(*args, **kwargs)
        finally:
            _recording.tape = None
            hook.remove()
            torch.set_rng_state(random_state)
            while self._originals:
                storage, original = self._originals.popitem()[1]
                storage.copy_(original)
        if set(map(id, reads.arrays)) - set(map(id, tree_leaves(result))):
            raise NotTapeable("Tensor.numpy() is for the results only")
        self._copy_result = _copier(result)
        self.result_addresses = set(map(address_of, tensors_in([result, [array.base for array in reads.arrays]])))

    @cached_property
    def outline(self) -> list[str]:
        """Each call as text, equal for two recordings of the same maths on the same lasting tensors."""
        names = {buffer.ctypes.data: f"argument {place}" for place, buffer in enumerate(self._inputs)}

        def name(value: Any) -> str:
            if isinstance(value, Tensor):
                address = address_of(value)
                return names.get(address, f"the tensor at {address:#x}") if value.numel() else "an empty tensor"
            return repr(value) if isinstance(value, int | float | str | np.generic) else type(value).__name__

        lines = []
        for place, call in enumerate(self.calls):
            arguments = ", ".join(map(name, tree_leaves((call.args, call.kwargs))))
            lines.append(f"{getattr(call.function, '__name__', 'a function')}({arguments})")
            names |= dict.fromkeys(map(address_of, call.new_tensors), f"result {place}")
        return lines

    @np.errstate(all="ignore")  # NaN passes as quietly as in torch, until the optimizer reports it
    def play(self, values: list[Any]) -> Any:
        for buffer, value in zip(self._inputs, values, strict=True):
            buffer[...] = value
        for step in self._steps:
            step()
        return self._copy_result()

    def add_call(self, function: Callable[..., None], args: Any, kwargs: Any, can_wait: bool) -> None:
        if tensors_in([cell.cell_contents for cell in getattr(function, "__closure__", None) or ()]):
            raise NotTapeable("an untaped function has to get its tensors as arguments, and not from a closure")
        args, kwargs = tree_map_only(Tensor, Tensor.detach, (args, kwargs))
        self.calls.append(Call(function, args, kwargs, can_wait=can_wait))

    def _untaped_step(self, call: Call) -> Step:
        """Return the step for an `untaped` call. Muster's own functions keep no tensor, and so need no copies."""
        if is_built_in(call.function):
            return partial(call.function, *call.args, **call.kwargs)
        made = {address_of(tensor) for each in self.calls for tensor in each.new_tensors}
        return partial(call.run_on_copies, made | {buffer.ctypes.data for buffer in self._inputs})

    def _make_input(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            self._inputs.append(value := value.copy())
        elif isinstance(value, Tensor | float):
            value = value.clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32)
            self._inputs.append(value.numpy())
        return value

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation is torch.ops.aten.lift_fresh.default:
            if args[0].numel() and args[0].data_ptr() not in [buffer.ctypes.data for buffer in self._inputs]:
                raise NotTapeable("a tensor is made from Python's or NumPy's numbers")
            return args[0]
        for storage in map(Tensor.untyped_storage, tensors_in((args, kwargs))):
            if storage.nbytes() and storage.data_ptr() not in self._originals:
                self._originals[storage.data_ptr()] = storage, storage.clone()
        if _REFUSED.intersection(operation.tags) or (kwargs or {}).get("generator") is not None:
            raise NotTapeable(f"{operation} reads a tensor's values, changes its shape, or has its own generator")
        result = self._perform(operation, args, kwargs or {})
        self.calls.append(Call(operation, *tree_map_only(Tensor, Tensor.detach, (args, kwargs or {}, result))))
        return result

    def _perform(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return operation(*args, **kwargs)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Return False, so that the first recording does not import the compiler, which takes seconds."""
        return False


class Tape(Recording):
    """A recording that plays its operations one by one."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._steps_at: dict[int, list[Step]] = {}
        super().__init__(function, args, kwargs)
        untaped = {place: call for place, call in enumerate(self.calls) if not call.is_operation}
        kept = self.result_addresses | set(map(address_of, tensors_in(list(untaped.values()))))
        for place, call in in_shared_buffers(self.calls, kept).items():
            self._steps_at[place] = steps_for(call.function, call.args, call.kwargs, call.result)
        for place, call in untaped.items():
            self._steps_at[place] = [self._untaped_step(call)]
        self._steps = [step for place in sorted(self._steps_at) for step in self._steps_at[place]]

    def _perform(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result, self._steps_at[len(self.calls)] = perform(operation, args, kwargs)
        return result


class _Reads(TorchFunctionMode):
    """Sees the ways to a tensor's values that pass by the dispatcher."""

    def __init__(self) -> None:
        self.arrays: list[Array] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ in ("tolist", "__array__", "__dlpack__", "__repr__", "__format__"):
            raise NotTapeable(f"Tensor.{function.__name__}() reads a tensor's values")
        result = function(*args, **(kwargs or {}))
        if isinstance(result, np.ndarray):
            self.arrays.append(result)
        return result


def _refuse_optimizer(optimizer: torch.optim.Optimizer, *_: object) -> None:
    """Refuse a recorded step of one of torch's optimizers, whose rates, counts and hooks are in Python."""
    if getattr(_recording, "tape", None) is not None:
        raise NotTapeable(f"it steps torch's {type(optimizer).__name__}, and only a muster.policy.Optimizer is taped")


def self_test(*, backward: bool) -> None:
    """Raise unless a small tape gives what plain torch gives, and changes what it changes."""

    def update(total: Tensor, x: Tensor) -> Tensor:
        y = (x * weight).t().sin().sum(0)
        return total.add_(torch.autograd.grad(y.sum(), weight)[0] if backward else y) * 2

    with torch.inference_mode(False), torch.enable_grad():
        weight, (x, other) = torch.ones(2, requires_grad=backward), torch.arange(8.0).view(2, 2, 2)
        result = Tape(partial(update, total := torch.ones(2)), (x,), {}).play([other.numpy()])
        if not (result.allclose(update(torch.ones(2), other)) and result.allclose(2 * total)):
            raise NotTapeable("its result differs from plain torch's")


def _copier(tree: Any) -> Callable[[], Any]:
    """Return a function that copies what the tree's buffers then hold. Named tuples come back as plain ones."""
    if isinstance(tree, np.ndarray) and isinstance(tree.base, Tensor):
        return tree.copy
    if isinstance(tree, Tensor):
        buffer = tree.detach().numpy()
        return lambda: torch.from_numpy(buffer.copy())
    if isinstance(tree, dict):
        named = [(name, _copier(item)) for name, item in tree.items()]
        return lambda: {name: copy() for name, copy in named}
    if isinstance(tree, tuple):
        copiers = [_copier(item) for item in tree]
        return lambda: tuple([copy() for copy in copiers])
    if tree is not None:
        raise NotTapeable(f"the result holds a {type(tree).__name__}")
    return lambda: None
