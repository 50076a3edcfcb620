"""Writes a stored policy as an ONNX file, or as C source with a header."""

from pathlib import Path
from typing import TYPE_CHECKING

from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.terminal.output import new_file

if TYPE_CHECKING:
    from muster.policy.runtime.about import About
    from muster.policy.runtime.configured import ConfiguredPolicy
    from muster.policy.runtime.snapshot import Snapshot

_ONNX_MODULES = ("onnx", "onnxscript", "onnxruntime")


def export(
    path: Path, source: ConfigSource | None, output: Path, group: str | None, sample: bool | None, float32: bool = False
) -> str:
    """Write the policy at `path` to `output`, and return a report that lists its inputs and outputs."""
    if output.suffix == ".C":
        raise ConfigError(f"Cannot write {output}: compilers take a .C file for C++. End its name with a small .c.")
    if output.suffix == ".c":
        require_extra("c", *_ONNX_MODULES, "emx_onnx_cgen")
        header = output.with_suffix(".h")
        with new_file(header, (".h",)) as header_draft, new_file(output, (".c",)) as draft:
            from muster.policy.export.c_source import to_c

            written = to_c(*_chosen(path, source, group, sample), header.name, float32=float32)
            draft.write_text(written.source, "utf-8")
            header_draft.write_text(written.header, "utf-8")
        return "\n".join([f"Wrote {output} and {header}.", *written.about.port_lines(), written.footprint])
    require_extra("onnx", *_ONNX_MODULES)
    with new_file(output, (".onnx", ".c")) as draft:
        from muster.entry.tools.info import about_onnx
        from muster.policy.export.onnx_model import to_onnx

        model = to_onnx(*_chosen(path, source, group, sample), float32=float32)
        draft.write_bytes(model)
    return "\n".join([f"Wrote {output}.", *about_onnx(model, output).port_lines()])


def _chosen(
    path: Path, source: ConfigSource | None, group: str | None, sample: bool | None
) -> "tuple[Snapshot, ConfiguredPolicy, About]":
    """Read the policy, or one group of it, and settle whether its export samples."""
    from muster.policy.runtime.about import About
    from muster.policy.runtime.loading import read_policy

    snapshot, policy = read_policy(path, source)
    groups = list(snapshot.spaces.groups)
    if group is None and len(groups) > 1:
        raise ConfigError(f"Each group is a model of its own. Give --group, or group=, as one of {', '.join(groups)}.")
    if group is None and groups:
        group = groups[0]
    if group is not None:
        snapshot = snapshot.of_group(group)
    if sample and not (policy.declaration.is_stochastic and policy.pacing.unit.has_steps):
        raise ConfigError("--sample: this policy has no distribution to sample from.")
    about = About.of(snapshot, path)
    about.group = group
    if about.provenance:
        about.provenance.pop("command", None)  # its paths are not for a file that is handed on
    if sample is not None and sample != about.samples:
        about.samples, about.score = sample, None  # the run's score is of acting the other way
    return snapshot, policy, about
