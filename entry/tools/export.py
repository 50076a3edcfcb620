"""Writes a stored policy as an ONNX file."""

from pathlib import Path

from muster.core.config.source import ConfigSource
from muster.core.system.extras import require_extra
from muster.entry.terminal.output import new_file


def export(path: Path, source: ConfigSource | None, output: Path) -> tuple[str, list[str]]:
    """Returns the model's inputs and outputs in words, and any warnings."""
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    with new_file(output, (".onnx",)) as draft:
        from muster.policy.export.onnx_model import describe, to_onnx
        from muster.policy.runtime.agent import read_policy

        snapshot, policy = read_policy(path, source)
        draft.write_bytes(model := to_onnx(snapshot, policy))
    warning = "The run was evaluated with sampled actions (policy.eval.sample), but the model takes the likeliest."
    return describe(model), [warning] * policy.settings.eval.sample
