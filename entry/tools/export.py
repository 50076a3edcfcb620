"""Writes a stored policy as an ONNX file."""

from pathlib import Path

from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.terminal.output import new_file


def export(path: Path, source: ConfigSource | None, output: Path, group: str | None, sample: bool | None) -> str:
    """Write the policy at `path` to `output`, and return a description of the model's inputs and outputs."""
    require_extra("onnx", "onnx", "onnxscript", "onnxruntime")
    with new_file(output, (".onnx",)) as draft:
        from muster.policy.export.onnx_model import describe, to_onnx
        from muster.policy.runtime.loading import read_policy

        snapshot, policy = read_policy(path, source)
        groups = list(snapshot.spaces.groups)
        if group is None and len(groups) > 1:
            raise ConfigError(
                f"Each group is a model of its own. Give --group, or group=, as one of {', '.join(groups)}."
            )
        if group is not None or groups:
            snapshot = snapshot.of_group(groups[0] if group is None else group)
        if sample and not (policy.declaration.is_stochastic and policy.pacing.unit.has_steps):
            raise ConfigError("--sample: this policy has no distribution to sample from.")
        samples = policy.settings.eval.sample if sample is None else sample
        model = to_onnx(snapshot, policy, samples=samples)
        draft.write_bytes(model)
    return describe(model)
