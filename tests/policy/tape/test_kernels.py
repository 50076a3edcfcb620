"""Each of the tape's kernels against torch, on arguments drawn from the operation's own signature."""

from functools import partial
from random import Random
from unittest.mock import Mock

import pytest
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from muster.policy.tape import kernels
from muster.policy.tape.numpy_kernels import KERNELS

TYPES = [torch.float32] * 6 + [torch.float64, torch.int64, torch.bool, torch.uint8, torch.float16, torch.bfloat16]
NUMBERS = [1, 1, 2, -1, 0, 0.5, -1.5, 0.1, 20, True]
MATRICES = {"mm": ["ij", "jk"], "addmm": ["ik", "ij", "jk"], "dot": ["i", "i"]}


class Draw:
    """The arguments of one call. They share a shape and a type often enough that torch accepts many."""

    def __init__(self, operation, seed):
        self.random = random = Random(seed)
        self.sizes = [0, 1, 2, 3] if random.random() < 0.15 else [1, 2, 3, 4]
        self.shape = random.choices(self.sizes, k=random.choice([0, 1, 2, 2, 2, 3]))
        self.type = random.choice(TYPES)
        sides = dict(zip("ijk", random.choices(self.sizes, k=3), strict=True))
        name = operation.overloadpacket.__name__.removesuffix("_")
        self.matrices = [[sides[side] for side in matrix] for matrix in MATRICES.get(name, [])]
        self.args, self.kwargs = [], {}
        for argument in operation._schema.arguments:
            if argument.has_default_value() and random.random() < 0.4:
                if not argument.kwarg_only:
                    break
            elif argument.kwarg_only:
                self.kwargs[argument.name] = self.value(argument.name, str(argument.real_type))
            else:
                self.args.append(self.value(argument.name, str(argument.real_type)))

    def value(self, name, kind):
        random = self.random
        axes = range(-max(1, len(self.shape)), max(1, len(self.shape)))
        if kind.startswith("Optional"):
            return None if random.random() < 0.3 else self.value(name, kind[9:-1])
        if name in FIXED:
            return FIXED[name]
        if name == "index":
            shape = [random.choice([size, min(1, size)]) for size in self.shape]
            return torch.randint(max(1, min(self.shape, default=1)), shape)
        if name == "out":
            return torch.empty(0, dtype=self.type)
        if name == "alpha" and random.random() < 0.5:
            return 1
        if name == "beta" and random.random() < 0.5:
            return 1
        if name == "threshold" and random.random() < 0.5:
            return 20
        return {
            "Tensor": lambda: self.tensor(torch.bool if name in ("mask", "condition") else None),
            "List[Tensor]": lambda: [self.tensor() for _ in range(random.randint(1, 3))],
            "number": lambda: random.choice(NUMBERS),
            "bool": lambda: random.random() < 0.5,
            "int": lambda: random.choice(axes),
            "List[int]": lambda: self.shape if name == "size" else random.sample(axes, random.choice([0, 1, 1, 2])),
            "ScalarType": lambda: random.choice([self.type, *TYPES[5:]]),
        }[kind]()

    def tensor(self, dtype=None):
        random = self.random
        shape = self.matrices.pop(0) if self.matrices else self.shape
        if random.random() < 0.25:
            shape = [random.choice([size, 1]) for size in shape[random.randint(0, len(shape)) :]]
        dtype = dtype or (self.type if random.random() < 0.8 else random.choice(TYPES))
        layout = random.choice(["plain", "plain", "transposed", "strided"]) if shape else "plain"
        if layout == "transposed":
            return fill(torch.empty(shape[::-1], dtype=dtype).permute(*reversed(range(len(shape)))))
        return fill(
            torch.empty((*shape, 2), dtype=dtype)[..., 1] if layout == "strided" else torch.empty(shape, dtype=dtype)
        )


FIXED = dict(layout=torch.strided, device="cpu", pin_memory=False, memory_format=None, half_to_float=False)


def fill(tensor):
    """Quarters, so that ties and zeros are common. They are positive where a cast would be undefined."""
    values = torch.randint(-8, 9, tensor.shape) / 4
    return tensor.copy_(values.abs() * 90 if tensor.dtype == torch.uint8 else values)


def forms(key):
    name, _, overload = key.partition(".")
    packets = [getattr(torch.ops.aten, each, None) for each in (name, f"{name}_")]
    return [found for packet in packets if (found := getattr(packet, overload or "default", None)) is not None]


def check(operation, seed):
    """Records a call, gives its tensors new values, and plays it. Returns the steps, unless torch refuses the call."""
    torch.manual_seed(seed)
    draw, copy = Draw(operation, seed), partial(tree_map_only, Tensor, Tensor.clone)
    args, kwargs = draw.args, draw.kwargs
    if "_log_softmax_backward" in str(operation) and args[0].shape != args[1].shape:  # torch reads past the smaller
        return None
    try:
        operation(*copy(args), **copy(kwargs))
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None
    call = f"{operation}(*{args}, **{kwargs}), seed {seed}"
    try:
        result, steps = kernels.perform(operation, tuple(args), kwargs)
    except Exception as error:
        raise AssertionError(call) from error
    is_index = [argument.name == "index" for argument in operation._schema.arguments]
    tree_map_only(Tensor, fill, [value for value, skips in zip(args, is_index, strict=False) if not skips])
    torch.manual_seed(seed)
    expected = operation(*copy(args), **copy(kwargs))
    torch.manual_seed(seed)
    for step in steps:
        step()
    torch.testing.assert_close(result, expected, equal_nan=True, msg=lambda text: f"{call}: {text}")
    return steps


def is_in_torch(step):
    function = getattr(step, "func", None)
    owner = getattr(function, "__self__", None)
    return function is kernels._redo or isinstance(function, OpOverload) or isinstance(owner, Tensor)


pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EXAMPLES = 120


@pytest.mark.parametrize("key", KERNELS)
def test_a_numpy_kernel_matches_torch(key):
    checked = [check(operation, seed) for operation in forms(key) for seed in range(EXAMPLES)]
    assert sum(not is_in_torch(steps[0]) for steps in checked if steps) >= 3


@pytest.mark.parametrize("key", [*kernels._WRITING_FORMS, "relu"])
def test_a_large_operation_matches_torch(key, monkeypatch):
    monkeypatch.setattr(kernels, "_LARGE", 0)
    monkeypatch.setattr(kernels, "_THIN", -1)
    checked = [check(operation, seed) for operation in forms(key) for seed in range(EXAMPLES)]
    assert sum(isinstance(getattr(steps[0], "func", None), OpOverload) for steps in checked if steps) >= 3


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("key", ["mm", "addmm"])
def test_a_product_in_onednn_matches_torch(key, monkeypatch):
    monkeypatch.setattr(kernels, "_ONEDNN_FROM", 1)
    monkeypatch.setattr(kernels, "multiply_in_onednn", multiply := Mock(wraps=kernels.multiply_in_onednn))
    for operation in forms(key):
        for seed in range(3 * EXAMPLES):
            check(operation, seed)
    assert multiply.called


@pytest.mark.parametrize("key", kernels._DRAWS)
def test_a_draw_matches_torch(key):
    assert sum(check(forms(key)[0], seed) is not None for seed in range(EXAMPLES)) >= 3
