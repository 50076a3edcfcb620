"""Says what a snapshot, a run or an ONNX file is."""

from pathlib import Path

from muster.core.system.errors import ConfigError, DamagedFile
from muster.core.system.extras import require_extra
from muster.policy.runtime.about import About, ports_of
from muster.policy.runtime.snapshot import Snapshot


def info(path: Path) -> About:
    if not path.exists():
        raise ConfigError(f"There is no policy at {path}. Give a snapshot, an .onnx file or a run folder.")
    if path.is_file() and path.suffix.lower() in (".c", ".h"):
        raise ConfigError(f"Open {path} to see what it is: an exported C file says so in its first comment.")
    if path.is_file() and path.suffix.lower() == ".onnx":
        require_extra("onnx", "onnx")
        return about_onnx(path.read_bytes(), path)
    return About.of(Snapshot.read(path), path)


def about_onnx(data: bytes, name: Path) -> About:
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(data)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        if "muster.format" not in metadata:
            raise ConfigError(
                f"{name} has no metadata of Muster's. It is cut short, or was not written by `muster export`."
            )
        return About.from_metadata(metadata).with_ports(ports_of(model.graph.input), ports_of(model.graph.output))
    except (DecodeError, ValueError) as error:
        raise DamagedFile(f"{name} is damaged, or is not an ONNX file ({error!s:.200}).") from None
