"""The one file format: a tree of arrays and JSON values in a safetensors file, with a checksum.

The safetensors metadata has one key, `muster`. It holds JSON with the file's kind, its format version,
a CRC-32 and the tree, in which each array is replaced by the name it is stored under.
"""

import json
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from muster.core.data.versions import Versioned
from muster.core.system.errors import DamagedFile

Array = NDArray[Any]
Arrays = dict[str, Array]

_ARRAY, _ITEMS = "$array", "$items"
_SCALARS = {str, int, float, bool, type(None)}


@dataclass(frozen=True)
class Segment:
    """A large part of a checkpoint's tree. It gets a file of its own, which is reused while its stamp stays."""

    stamp: int
    tree: dict[str, Any]


class Format(Versioned):
    def dump(self, tree: dict[str, Any]) -> bytes:
        arrays: Arrays = {}
        skeleton = _split(tree, "", arrays)
        checksum = _checksum(skeleton, arrays)
        header = {"kind": self.kind, "version": self.version, "checksum": checksum, "tree": skeleton}
        return safetensors.numpy.save(arrays, metadata={"muster": json.dumps(header)})

    def load(self, data: bytes, name: object) -> dict[str, Any]:
        """Return the dumped tree, upgraded if its format is old. `name` identifies the file in errors."""
        try:
            arrays = safetensors.numpy.load(data)
            length = int.from_bytes(data[:8], "little")
            header = json.loads(json.loads(data[8 : 8 + length])["__metadata__"]["muster"])
            kind, version = header["kind"], header["version"]
            intact = header["checksum"] == _checksum(header["tree"], arrays)
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise DamagedFile(f"{name} is cut short, or is not a Muster {self.kind} ({error}).") from None
        if kind != self.kind:
            raise DamagedFile(f"{name} is a {kind}, not a {self.kind}.")
        self.check(version, name)  # first, as a newer format may have another checksum
        if not intact:
            raise DamagedFile(f"{name} is damaged: its checksum does not match its contents.")
        return self.upgrade(_join(header["tree"], arrays), version, name)


def _split(value: Any, path: str, arrays: Arrays) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        while path in arrays:
            path += "'"
        arrays[path] = np.asarray(value, order="C")  # safetensors would scramble any other order
        return {_ARRAY: path}
    prefix = f"{path}/" if path else ""
    if isinstance(value, dict):
        items = {key: _split(item, f"{prefix}{key}", arrays) for key, item in value.items()}
        is_plain = all(isinstance(key, str) and key not in (_ARRAY, _ITEMS) for key in items)
        return items if is_plain else {_ITEMS: list(items.items())}
    if isinstance(value, list | tuple):
        return [_split(item, f"{prefix}{index}", arrays) for index, item in enumerate(value)]
    return value


def _join(value: Any, arrays: Arrays) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return arrays[value[_ARRAY]]
        items = value.get(_ITEMS, value.items())
        return {key: item if type(item) in _SCALARS else _join(item, arrays) for key, item in items}
    if isinstance(value, list):
        return [_join(item, arrays) for item in value]
    return value


def _checksum(skeleton: Any, arrays: Arrays) -> int:
    checksum = zlib.crc32(json.dumps(skeleton).encode())
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype.str} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.data, checksum)
    return checksum
