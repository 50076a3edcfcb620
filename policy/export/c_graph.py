"""Compiles a traced model into one static C function for one row, with emx-onnx-cgen."""

import functools
import math
import re
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from emx_onnx_cgen.compiler import Compiler, CompilerOptions
from onnx_ir.passes.common import RemoveUnusedNodesPass, ShapeInferencePass
from onnxscript.optimizer import optimize_ir

from muster.core.system.errors import ConfigError
from muster.policy.export.tracing import editable, quiet

FUNCTION = "run_graph"
_DRAWS = ("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
_OTHER_RANDOM = ("Bernoulli", "Multinomial")
"""Operations that the library would compile into the same draws at every step."""
_ADVICE = "Export it as .onnx, or write that operation in another way."


@dataclass(frozen=True)
class Noise:
    """An input that the caller fills with `offset + scale * draw`, for draws that are standard normal or in (0, 1)."""

    shape: list[int]
    dtype: str
    is_normal: bool
    offset: float
    scale: float

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class CGraph:
    source: str
    """The weights, and `FUNCTION`, which takes `inputs`, then `noises`, then all of the model's outputs."""
    inputs: list[str]
    """The model's inputs that the graph reads."""
    noises: list[Noise]
    weight_bytes: int
    stack_bytes: int
    """The size of all intermediate results, which are local arrays."""


def compile_graph(traced: Any) -> CGraph:
    model = _for_one_row(traced)
    graph = model.graph
    _refuse_inexpressible(graph)
    draws = [node for node in graph if node.op_type in _DRAWS]
    named = list(graph.inputs)
    noises = [_take_as_input(node, graph) for node in draws]
    RemoveUnusedNodesPass()(model)
    _avoid_library_faults(graph)
    inputs = [str(value.name) for value in named if value.is_graph_input()]
    _rename(graph)
    try:
        source = _compiler().compile(ir.to_proto(model))
    except Exception as error:
        raise ConfigError(f"This policy cannot be written as C. {error!s:.300}\n{_ADVICE}") from error
    results = [value for node in graph for value in node.outputs]
    gates = sum(4 * 4 * node.attributes.get_int("hidden_size", 0) for node in graph)  # of an LSTM or a GRU
    stack_bytes = gates + sum(16 * math.ceil(_bytes(value) / 16) for value in [*results, *graph.inputs[len(inputs) :]])
    return CGraph(_as_private_c99(source), inputs, noises, sum(map(_bytes, graph.initializers.values())), stack_bytes)


@functools.cache  # it takes a second to read its templates
def _compiler() -> Any:
    """Return a compiler with no thresholds, past which it would use the heap for results and a file for weights."""
    return Compiler(CompilerOptions(model_name=FUNCTION, large_temp_threshold_bytes=0, large_weight_threshold=0))


def _for_one_row(traced: Any) -> ir.Model:
    """Fix the batch at 1, and compute now all that depends on no input, such as an LSTM's reordered weights."""
    model = editable(traced)
    for value in (*model.graph.inputs, *model.graph.outputs):
        value.shape = ir.Shape([1, *_shape(value)[1:]])
    for node in model.graph:
        for value in node.outputs:
            if not value.is_graph_output():
                value.shape = None  # to be inferred again
    with quiet():
        ShapeInferencePass()(model)
        optimize_ir(model, num_iterations=10, output_size_limit=2**31, should_fold=lambda node: True)
        ShapeInferencePass()(model)
    return model


def _refuse_inexpressible(graph: ir.Graph) -> None:
    for node in graph:
        if node.op_type in _OTHER_RANDOM:
            raise ConfigError(
                f"This policy cannot be written as C, which has no random {node.op_type}. "
                "Draw with torch.rand_like or torch.randn_like, or give --no-sample."
            )
        if any(value.shape is None or not value.shape.is_static() for value in node.outputs):
            raise ConfigError(
                f"This policy cannot be written as C: the size of a result of {node.op_type} is not fixed. {_ADVICE}"
            )


def _take_as_input(node: ir.Node, graph: ir.Graph) -> Noise:
    """Replace a random operation with a new input, since the library's generator restarts at every call."""
    (drawn,) = node.outputs
    given = ir.Value(type=drawn.type, shape=drawn.shape)
    graph.inputs.append(given)
    drawn.replace_all_uses_with(given)
    number, is_normal = node.attributes.get_float, "Normal" in node.op_type
    offset = number("mean" if is_normal else "low", 0.0)
    scale = number("scale", 1.0) if is_normal else number("high", 1.0) - offset
    return Noise(_shape(given), _dtype(given).numpy().name, is_normal, offset, scale)


def _avoid_library_faults(graph: ir.Graph) -> None:
    for value in list(graph.inputs):
        if not value.uses():  # it would be an unused parameter
            graph.inputs.remove(value)
    for index, value in enumerate(graph.outputs):
        if value.producer() is None:  # a constant output would never be written
            copy = ir.node("Identity", [value], outputs=[ir.Value(type=value.type, shape=value.shape)])
            graph.append(copy)
            graph.outputs[index] = copy.outputs[0]
    for node in graph:
        if node.op_type == "GRU" and node.attributes.get_string("direction") == "forward":
            del node.attributes["direction"]  # it refuses the default if that is spelled out


def _rename(graph: ir.Graph) -> None:
    """Replace all names. They come from the user's code, and the library copies them into comments as they are."""
    graph.name = FUNCTION
    for index, node in enumerate(graph):
        node.name = node.op_type.lower()
        for place, value in enumerate(node.outputs):
            value.name = f"result{index}_{place}"
    for kind, values in (("in", graph.inputs), ("out", graph.outputs), ("c", list(graph.initializers.values()))):
        for index, value in enumerate(values):
            value.name = f"{kind}{index}"


def _as_private_c99(source: str) -> str:
    """Make the library's symbols static, so that two policies link, and cast what C99 will not convert to const."""
    source = re.sub(rf"(?ms)^_Bool {FUNCTION}_load\(.*?^}}\n+", "", source)  # for weights in a file
    source = re.sub(r"(?m)^extern const .*\n", "", source)
    source = re.sub(r"(?m)^const EMX_UNUSED ", "static const EMX_UNUSED ", source)
    before, _, function = source.partition(f"\nvoid {FUNCTION}(")
    function = re.sub(r"\b((?:tmp|out)\d+\w*)(?=[,)])", r"(void *)\1", function)
    return f"{before}\nstatic void {FUNCTION}({function}"


def _shape(value: ir.Value) -> list[Any]:
    assert value.shape is not None
    return list(value.shape)


def _dtype(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


def _bytes(value: ir.Value) -> int:
    return int(math.prod(_shape(value)) * _dtype(value).itemsize)
