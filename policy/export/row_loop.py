"""Makes an ONNX model of one row into a model of any number of rows."""

import copy
from typing import Any

from onnx import TensorProto, compose, helper

BATCH = "batch"
"""The name of every input's and output's first axis."""


def for_any_batch(traced: Any) -> Any:
    """Return a copy of the model, whose graph is inside a Scan over the batch if it takes only one row."""
    model = copy.deepcopy(traced)
    if model.graph.input[0].type.tensor_type.shape.dim[0].dim_param:
        return model
    inputs, outputs = list(model.graph.input), list(model.graph.output)
    scanned = [f"rows/{value.name}" for value in inputs]
    stacked = [f"rows/{value.name}" for value in outputs]
    body = compose.add_prefix_graph(model.graph, "row/")
    nodes = [
        *(helper.make_node("Unsqueeze", [value.name, "rows/axis"], [f"rows/{value.name}"]) for value in inputs),
        helper.make_node("Scan", scanned, stacked, body=body, num_scan_inputs=len(inputs)),
        *(helper.make_node("Squeeze", [f"rows/{value.name}", "rows/axis"], [value.name]) for value in outputs),
    ]
    for value in inputs + outputs:
        value.type.tensor_type.shape.dim[0].dim_param = BATCH
    axis = helper.make_tensor("rows/axis", TensorProto.INT64, [1], [1])
    model.graph.CopyFrom(helper.make_graph(nodes, model.graph.name, inputs, outputs, [axis]))
    return model
