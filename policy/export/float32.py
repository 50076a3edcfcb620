"""Rewrites an ONNX model so that it has no float64."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript.optimizer import optimize_ir

from muster.policy.export.tracing import editable, quiet

_DOUBLE, _FLOAT = ir.DataType.DOUBLE, ir.DataType.FLOAT
_INWARD = {"Max": [np.inf], "Min": [-np.inf], "Clip": [np.inf, -np.inf]}
"""For each operation that clips: the way into the allowed range from each input after its first."""


def to_float32(traced: Any) -> Any:
    """Return a copy of the model in which every float64 input, output, constant and result is float32."""
    model = editable(traced)
    graph = model.graph
    with quiet():
        for node in list(graph.all_nodes()):
            _round_bounds_inward(node)
        values = [*graph.inputs, *graph.initializers.values()]
        for node in graph.all_nodes():
            values += node.outputs
            for name, attribute in list(node.attributes.items()):
                if name in ("to", "dtype") and attribute.value == _DOUBLE:
                    node.attributes[name] = ir.AttrInt64(name, _FLOAT)
                elif attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype == _DOUBLE:
                    node.attributes[name] = ir.AttrTensor(name, ir.tensor(attribute.value.numpy().astype(np.float32)))
        for value in values:
            if value.dtype == _DOUBLE:
                value.dtype = _FLOAT
                if value.const_value is not None:
                    value.const_value = ir.tensor(value.const_value.numpy().astype(np.float32), name=value.name)
        optimize_ir(model)  # drops the casts that now do nothing
    return ir.to_proto(model)


def _round_bounds_inward(node: ir.Node) -> None:
    """Give a clip float32 bounds within its float64 ones. The nearest to 0.1 is above it, and so out of the space."""
    for index, (value, inward) in enumerate(zip(node.inputs[1:], _INWARD.get(node.op_type, []), strict=False), 1):
        tensor = None if value is None else ir.convenience.get_const_tensor(value)
        if tensor is not None and tensor.dtype == _DOUBLE:
            exact = tensor.numpy()
            nearest = exact.astype(np.float32)
            is_outside = nearest < exact if inward > 0 else nearest > exact
            bound = np.where(is_outside, np.nextafter(nearest, np.float32(inward)), nearest)
            constant = ir.node("Constant", [], {"value": ir.tensor(bound)})
            node.prepend(constant)
            node.replace_input_with(index, constant.outputs[0])
