"""Records the tensor operations of a function once, backward pass included, and plays them back on later calls.

At RL's sizes, torch spends several times longer on dispatching, autograd and allocation than on the maths.
A tape has none of those: each operation reads and writes the buffers that it had when it was recorded, and
views cost nothing. It is to a CPU what a CUDA graph is to a GPU, and has the same rule. A taped function
may depend only on its arguments and on tensors that change in place, and may not branch on their values.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from muster.core.archive import Array
from muster.policy.contract import Mode
from muster.policy.settings import FeedForward, TapedSettings
from muster.policy.tape.kernels import Step, perform

P = ParamSpec("P")
R = TypeVar("R")

_MAX_TAPES = 32
"""For one function. Each set of shapes needs its own, and further ones run in plain torch."""
_MAX_BYTES = 2**20
"""Of one call's arguments. With more, the maths outweighs the overhead, and a tape would only hold memory."""

_recording = threading.local()


def can_tape(mode: Mode[Any]) -> bool:
    """Only our own dense networks are known to keep the rule. A user's code always runs as it is written."""
    settings = mode.settings
    return (
        isinstance(settings, TapedSettings)
        and settings.tape
        and isinstance(settings.type, str)
        and ":" not in settings.type
        and isinstance(model := getattr(settings, "model", None), FeedForward)
        and model.encoder is None
        and settings.sequence_length is None
        and all(space.picture_axis is None for space in mode.spaces.observation.values())
        and mode.state.device.type == "cpu"
    )


def taped(mode: Mode[Any], function: Callable[P, R]) -> Callable[P, R]:
    """The function, played from tapes if the mode allows. Its float arguments then reach it as tensors."""
    if not can_tape(mode):
        return function
    tapes: dict[Hashable, _Tape] = {}

    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        values: list[Any] = []
        shapes = _flatten((args, kwargs), values)
        with np.errstate(all="ignore"):  # NaN passes as quietly as in torch, until the optimizer reports it
            if (tape := tapes.get(shapes)) is not None:
                tape.play(values)
            elif len(tapes) < _MAX_TAPES and sum(getattr(value, "nbytes", 0) for value in values) <= _MAX_BYTES:
                tape = tapes[shapes] = _Tape(function, args, kwargs)
            else:
                return function(*args, **kwargs)
        return cast(R, tape.copy_result())

    return call


def untaped(function: Callable[P, None]) -> Callable[P, None]:
    """A tape calls this function anew each time, so it may keep counts, branch, or talk to other processes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        if (tape := getattr(_recording, "tape", None)) is None:
            return function(*args, **kwargs)
        with _disable_current_modes():
            args, kwargs = _map(Tensor.detach, Tensor, (args, kwargs))
            tape.steps.append(functools.partial(function, *args, **kwargs))
            tape.steps[-1]()

    return call


class _Tape(TorchDispatchMode):
    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        """Recording is also the first call. It runs the same steps as the later ones, and so rounds the same."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Step] = []
        self._inputs: list[Array] = []
        args, kwargs = _map(self._make_input, (Tensor, np.ndarray, float), (args, kwargs))
        _recording.tape = self
        try:
            with torch.inference_mode(False), self:  # which would hide what composite operations do
                result = function(*args, **kwargs)
        finally:
            _recording.tape = None
        self.copy_result = _copier(result)

    def play(self, values: list[Any]) -> None:
        for buffer, value in zip(self._inputs, values, strict=True):
            buffer[...] = value
        for step in self.steps:
            step()

    def _make_input(self, value: Tensor | Array | float) -> Tensor | Array:
        if isinstance(value, np.ndarray):
            self._inputs.append(value.copy())
            return self._inputs[-1]
        tensor = value.clone() if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float32)
        self._inputs.append(tensor.numpy())
        return tensor

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, step = perform(operation, args, kwargs or {})
        if step is not None:
            self.steps.append(step)
        return result

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or else the first recording imports the compiler, which takes seconds."""
        return False


def _flatten(tree: Any, values: list[Any]) -> Hashable:
    """Adds the tensors, arrays and floats to `values`, and returns all else that there is to know of the tree."""
    if isinstance(tree, np.ndarray):
        values.append(tree)
        return tree.shape, tree.dtype
    if isinstance(tree, float):
        values.append(tree)
        return float
    if isinstance(tree, tuple):
        return tuple([_flatten(item, values) for item in tree])
    if isinstance(tree, dict):
        return (*tree, *[_flatten(item, values) for item in tree.values()])
    return _flatten(tree.numpy(), values) if isinstance(tree, Tensor) else cast(Hashable, tree)


def _copier(tree: Any) -> Callable[[], Any]:
    """Gives what the tree's buffers hold at the time. Named tuples come back as plain ones."""
    if isinstance(tree, np.ndarray):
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
    return lambda: tree


def _map(change: Callable[[Any], Any], kind: Any, tree: Any) -> Any:
    if isinstance(tree, kind):
        return change(tree)
    if isinstance(tree, dict):
        return {name: _map(change, kind, item) for name, item in tree.items()}
    if isinstance(tree, tuple):
        items = [_map(change, kind, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else tuple(items)
    return tree
