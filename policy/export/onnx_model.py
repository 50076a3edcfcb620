"""Turns a stored policy into one ONNX file."""

import onnx

from muster.policy.export.guard import with_guard
from muster.policy.export.row_loop import for_any_batch
from muster.policy.export.verified import verified_model
from muster.policy.runtime.about import About
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot

_DESCRIPTION = (
    "A Muster policy. Give it raw observations, and action_mask if it has that input; action is ready for the env. "
    "The first axis of every array is the batch. Each state.* input is zeros at the start of an episode, and after "
    "that the last step's next_state.* output. Where the output `valid` is false, the row had a bad reading, such as "
    "NaN: do not use its action."
)


def to_onnx(snapshot: Snapshot, policy: ConfiguredPolicy, about: About, *, float32: bool) -> bytes:
    """Return the serialized model, with `about` in its metadata."""
    graph, traced = verified_model(snapshot, policy, samples=bool(about.samples), float32=float32)
    model = with_guard(for_any_batch(traced), graph)
    model.doc_string = _DESCRIPTION
    onnx.helper.set_model_props(model, about.to_metadata())
    data: bytes = model.SerializeToString()
    return data
