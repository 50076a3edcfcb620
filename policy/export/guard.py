"""Adds the check for bad readings to an ONNX model."""

from typing import Any

import numpy as np
import onnx_ir as ir

from muster.core.data.archive import Array
from muster.core.data.spaces import MASK
from muster.policy.export.row_loop import BATCH
from muster.policy.export.traceable import TraceablePolicy
from muster.policy.export.tracing import editable
from muster.policy.runtime.readings import sound_ranges

_NO_WHERE = (ir.DataType.BOOL, ir.DataType.INT8, ir.DataType.INT16)
"""The types for which onnxruntime has no Where."""


def with_guard(unguarded: Any, policy: TraceablePolicy) -> Any:
    """Return the model with a last output, `valid`. A row for which that is false keeps its state."""
    model = editable(unguarded)
    graph, add = model.graph, _Nodes(model.graph)
    inputs = {value.name: value for value in graph.inputs}
    rows = add.op("Shape", graph.inputs[0], end=1)
    checks = [add.op("ConstantOfShape", rows, value=ir.tensor(np.array([True])))]

    for part, (low, high) in sound_ranges(policy.spaces.observation).items():
        value = inputs[policy.part_names[part]]
        readers = list(value.uses())
        is_sound = add.within(value, low, high)
        checks.append(add.all_in_row(is_sound))
        if low.dtype.kind != "f":  # as an index, a bad one would fail the whole batch
            harmless = add.op("Where", is_sound, value, low)
            for node, index in readers:
                node.replace_input_with(index, harmless)
    if MASK in inputs:
        choices = policy.spaces.action.choices
        entry_of_action = np.eye(len(choices), dtype=np.float32).repeat(choices, axis=0)
        legal = add.op("MatMul", add.op("Cast", inputs[MASK], to=ir.DataType.FLOAT), entry_of_action)
        checks.append(add.all_in_row(add.op("Greater", legal, np.array(0, np.float32))))
    states = [inputs[name] for name in policy.state_names]
    for state in states:
        if _dtype(state).is_floating_point():
            largest = np.finfo(_dtype(state).numpy()).max
            checks.append(add.all_in_row(add.within(state, -largest, largest)))

    valid = checks[0]
    for check in checks[1:]:
        valid = add.op("And", valid, check)
    for state in states:
        index = policy.output_names.index(f"next_{state.name}")
        after = graph.outputs[index]
        kept = add.choose_rows(valid, after, state)
        name, after.name = after.name, f"unguarded/{after.name}"
        kept.name, kept.type, kept.shape = name, after.type, after.shape
        graph.outputs[index] = kept
    valid.name, valid.dtype, valid.shape = "valid", ir.DataType.BOOL, ir.Shape([BATCH])
    graph.outputs.append(valid)
    graph.sort()
    return ir.to_proto(model)


def _dtype(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None
    return value.dtype


class _Nodes:
    """Appends operations to a graph."""

    def __init__(self, graph: ir.Graph) -> None:
        self._tape = ir.tape.Tape(graph)

    def op(self, kind: str, *inputs: ir.Value | Array, **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.op("Constant", value=ir.tensor(each)) for each in inputs]
        return self._tape.op(kind, values, attributes)

    def within(self, value: ir.Value, low: Any, high: Any) -> ir.Value:
        """Return whether each entry is from `low` to `high`, which NaN is not."""
        low, high = (np.array(bound, _dtype(value).numpy()) for bound in (low, high))
        return self.op("And", self.op("GreaterOrEqual", value, low), self.op("LessOrEqual", value, high))

    def all_in_row(self, truths: ir.Value) -> ir.Value:
        numbers = self.op("Cast", self.op("Flatten", truths, axis=1), to=ir.DataType.INT32)
        return self.op("Cast", self.op("ReduceMin", numbers, np.array([1]), keepdims=0), to=ir.DataType.BOOL)

    def choose_rows(self, condition: ir.Value, chosen: ir.Value, other: ir.Value) -> ir.Value:
        assert other.shape is not None
        condition = self.op("Reshape", condition, np.array([-1] + [1] * (len(other.shape) - 1)))
        if other.dtype not in _NO_WHERE:
            return self.op("Where", condition, chosen, other)
        wide = (self.op("Cast", each, to=ir.DataType.INT32) for each in (chosen, other))
        return self.op("Cast", self.op("Where", condition, *wide), to=other.dtype)
