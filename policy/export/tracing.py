"""Traces a policy into an ONNX graph with torch's exporter."""

import copy
import gc
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import opset18

from muster.policy.export.row_loop import BATCH
from muster.policy.export.traceable import TraceablePolicy

_OPSET = 18
_ALL_OUTPUTS = {"GRU": 2, "LSTM": 3}


def trace(graph: TraceablePolicy) -> Any:
    """Trace the policy for a batch of any size, or for one row if its code fixes that size, as `len(tensor)` does."""
    example = graph.example(rows=2)  # torch takes a size of 1 to be fixed
    batch = torch.export.Dim(BATCH)
    with suppress(Exception):  # a failure that has another cause comes again below
        return _export(graph, example, shapes=([{0: batch} for _ in example],))
    return _export(graph, graph.example(rows=1), shapes=None)


def editable(model: Any) -> ir.Model:
    """Return a copy of a model to rewrite. Without the copy, renaming a tensor would rename it in both."""
    return ir.serde.deserialize_model(copy.deepcopy(model))


def _export(graph: TraceablePolicy, example: list[torch.Tensor], shapes: Any) -> Any:
    aten = torch.ops.aten
    with quiet(), torch.no_grad():
        program = torch.export.export(graph, (example,), dynamic_shapes=shapes, strict=False)
        exported = torch.onnx.export(
            program,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            custom_translation_table={aten.uniform.default: _uniform, aten.bernoulli.default: _bernoulli},
            verbose=False,
        )
    assert exported is not None
    passes.ClearMetadataAndDocStringPass()(exported.model)  # its stack traces hold this machine's paths
    _merge_duplicates(exported.model)
    return exported.model_proto


def _merge_duplicates(model: ir.Model) -> None:
    """Keep one of each weight and operation. A graph that samples has its network twice."""
    for node in model.graph:
        if node.op_type in _ALL_OUTPUTS:  # a copy that has lost its unused outputs would not count as equal
            node.resize_outputs(_ALL_OUTPUTS[node.op_type])
    passes.NameFixPass()(model)
    passes.DeduplicateInitializersPass(size_limit=2**31)(model)
    passes.CommonSubexpressionEliminationPass()(model)


def _uniform(tensor: Any, low: float = 0.0, high: float = 1.0) -> Any:
    """Translate `Tensor.uniform_`, which torch's exporter cannot."""
    return opset18.RandomUniformLike(tensor, low=float(low), high=float(high))


def _bernoulli(probability: Any) -> Any:
    """Translate `torch.bernoulli` into a uniform draw, which C can take from its own generator."""
    return opset18.CastLike(opset18.Less(_uniform(probability), probability), probability)


@contextmanager
def quiet() -> Iterator[None]:
    """Silence the exporter, which warns about its own insides, and prints whole graphs when it fails."""
    with ExitStack() as undo:
        undo.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        if gc.isenabled():
            undo.callback(gc.enable)
            gc.disable()  # collecting would take a fifth of the time
        with warnings.catch_warnings(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield


def first_cause(error: BaseException) -> str:
    """Return the innermost error's first line, and the policy's line that led to it."""
    while error.__cause__ is not None:
        error = error.__cause__
    frames = traceback.extract_tb(error.__traceback__)
    libraries = [Path(package.__file__ or "").parent for package in (torch, np)]
    is_traced, place = False, ""
    for frame in frames:
        is_traced = is_traced or frame.filename == TraceablePolicy.forward.__code__.co_filename
        if is_traced and not any(Path(frame.filename).is_relative_to(library) for library in libraries):
            place = f"\nAt {frame.filename}, line {frame.lineno}: {frame.line}"
    summary = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {summary:.300}{place}"
