"""Turns a stored policy into one ONNX model, and refuses one that would not act as the policy does."""

import gc
import io
import logging
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import onnxscript.ir.passes.common as passes
import torch
from onnxscript import opset18

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Space, Spaces
from muster.core.system.errors import ConfigError, MusterError
from muster.policy.export.row_loop import BATCH, for_each_row
from muster.policy.export.traceable import TraceablePolicy
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.snapshot import Snapshot

_FORMAT_VERSION = 1
_OPSET = 18
_TRIAL_ROWS, _TRIAL_STEPS = 5, 40
_TRIAL_TOLERANCE = 1e-3
_TIES_ALLOWED = 2
"""Actions that may differ in the trial, since rounding can tip a near tie between two discrete actions."""

_DESCRIPTION = (
    "A Muster policy. Give it raw observations, and action_mask if it has that input; action is ready for the env. "
    "The first axis of every array is the batch. Each state.* input is zeros at the start of an episode, and after "
    "that the last step's next_state.* output."
)
_ADVICE = (
    "Eval mode, preprocessors and encoders must be plain torch operations on their arguments: no NumPy, no .item(), "
    "no `if` or loop over a tensor, no random numbers, and no memory but what they return. "
    "muster.policy.load runs any policy."
)


@torch.random.fork_rng(devices=[])  # building a network draws from the caller's generator
def to_onnx(snapshot: Snapshot, policy: ConfiguredPolicy, *, samples: bool = False) -> bytes:
    """Return the serialized model. With `samples`, its actions are drawn as in collect mode."""
    graph = TraceablePolicy(snapshot, policy, samples=samples).eval()
    try:
        model = _trace(graph)
        model.doc_string = _DESCRIPTION
        onnx.helper.set_model_props(model, _metadata(snapshot))
        data: bytes = model.SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(data, options, providers=["CPUExecutionProvider"])
        differing = _count_differences(session, graph, snapshot, policy)
    except MusterError:
        raise
    except Exception as error:
        raise ConfigError(f"This policy cannot be exported. {_first_cause(error)}\n{_ADVICE}") from error
    if differing > _TIES_ALLOWED:
        raise ConfigError(
            f"This policy cannot be exported. In a trial, {differing} of the model's {_TRIAL_ROWS * _TRIAL_STEPS} "
            f"actions were not the policy's.\n{_ADVICE}"
        )
    return data


def describe(data: bytes) -> str:
    """Return a line for each of a model's inputs and outputs."""
    graph = onnx.load_from_string(data).graph
    lines = []
    for side, values in (("in", graph.input), ("out", graph.output)):
        for value in values:
            tensor = value.type.tensor_type
            shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
            lines.append(f"  {side:<4}{value.name}: {onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)} [{shape}]")
    return "\n".join(lines)


def _metadata(snapshot: Snapshot) -> dict[str, str]:
    return {
        "muster.format": str(_FORMAT_VERSION),
        "muster.name": snapshot.config.get("name", ""),
        "muster.version": str(snapshot.version),
        "muster.env_steps": str(snapshot.env_steps),
        "muster.spaces": snapshot.spaces.model_dump_json(),
    }


def _trace(graph: TraceablePolicy) -> Any:
    """Trace the policy for a batch of any size. If its code fixes that size, as `len(tensor)` does, loop over rows."""
    example = graph.example(rows=2)  # torch takes a size of 1 to be fixed
    batch = torch.export.Dim(BATCH)
    with suppress(Exception):  # a failure that has another cause comes again below
        return _export(graph, example, shapes=([{0: batch} for _ in example],))
    return for_each_row(_export(graph, graph.example(rows=1), shapes=None))


def _export(graph: TraceablePolicy, example: list[torch.Tensor], shapes: Any) -> Any:
    with _quiet(), torch.no_grad():
        program = torch.export.export(graph, (example,), dynamic_shapes=shapes, strict=False)
        exported = torch.onnx.export(
            program,
            input_names=graph.input_names,
            output_names=graph.output_names,
            dynamic_shapes=shapes,
            opset_version=_OPSET,
            custom_translation_table={torch.ops.aten.uniform.default: _uniform},
            verbose=False,
        )
    assert exported is not None
    passes.ClearMetadataAndDocStringPass()(exported.model)  # its stack traces hold this machine's paths
    return exported.model_proto


def _uniform(tensor: Any, low: float = 0.0, high: float = 1.0) -> Any:
    """Translate `Tensor.uniform_`, which torch's exporter cannot."""
    return opset18.RandomUniformLike(tensor, low=float(low), high=float(high))


@contextmanager
def _quiet() -> Iterator[None]:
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


def _first_cause(error: BaseException) -> str:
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


def _count_differences(session: Any, graph: TraceablePolicy, snapshot: Snapshot, policy: ConfiguredPolicy) -> int:
    """Play made-up episodes with the model and with the policy, and count the actions that differ.

    Tracing silently freezes whatever is not a tensor operation, and only this would show it.
    """
    rng, envs = np.random.default_rng(0), np.arange(_TRIAL_ROWS)
    actor = Driver(policy, "eval", snapshot.spaces, _TRIAL_ROWS)
    actor.load(snapshot)
    state = {name: zeros.numpy() for name, zeros in graph.first_state(_TRIAL_ROWS).items()}
    routes = [route for route, _ in snapshot.spaces.action.parts] or [()]
    differing = 0
    for step in range(_TRIAL_STEPS):
        raw = _random_parts(snapshot.spaces, rng)
        is_first = step % (4 + 3 * envs) == 0  # each row's episodes have a length of their own
        for first in (True, False):
            chosen = envs[is_first == first]
            if len(chosen):
                actor.observe(chosen, {name: part[chosen] for name, part in raw.items()}, first=first)
        for memory in state.values():
            memory[is_first] = 0
        outputs = session.run(None, {graph.part_names[name]: part for name, part in raw.items()} | state)
        state = dict(zip(state, outputs[len(routes) :], strict=False))
        likeliest = outputs[len(routes) + len(state) :] or outputs
        acted, is_close = actor.act(envs, {}).env_action, np.ones(_TRIAL_ROWS, bool)
        for route, action in zip(routes, likeliest, strict=False):
            expected = np.array([reduce(getitem, route, each) for each in acted])  # type: ignore[arg-type]
            close = np.isclose(action, expected, _TRIAL_TOLERANCE, _TRIAL_TOLERANCE, equal_nan=True)
            is_close &= close.reshape(_TRIAL_ROWS, -1).all(1)
        differing += int((~is_close).sum())
    return differing


def _random_parts(spaces: Spaces, rng: np.random.Generator) -> Arrays:
    parts = {name: _random_rows(space, rng) for name, space in spaces.stored.items()}
    if MASK in parts:
        parts[MASK][~spaces.has_legal_action(parts[MASK])] = True
    return parts


def _random_rows(space: Space, rng: np.random.Generator) -> Array:
    """Draw values within the bounds, and no further than a few hundred from the value that is nearest to zero."""
    low, high = space.bounds
    nearest, reach = np.clip(0, low, high), np.where(np.isfinite(high - low), 255, 2)
    values = rng.uniform(
        np.maximum(low, nearest - reach), np.minimum(high, nearest + reach), (_TRIAL_ROWS, *space.shape)
    )
    return np.asarray(values if np.dtype(space.dtype).kind == "f" else values.round(), space.dtype)
