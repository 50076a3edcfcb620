"""How a collector and an env's process talk, over that process's standard input and output.

Calls go down as pickles. Replies come up as plain values, so nothing that an env sends is executed.
"""

import marshal
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from muster.collector.envs.gym_adapter import Crash, Started
from muster.collector.managers.manager import Reply
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes | None:
    """Read the next message, or return None once the other side has gone."""
    size = int.from_bytes(pipe.read(8), "little")
    data = pipe.read(size)
    return data if size and len(data) == size else None


def encode(reply: Reply) -> bytes:
    if isinstance(reply, Crash):
        return marshal.dumps(("crash", *reply))
    if isinstance(reply, Started):
        spaces, time_limit, first, attributes = reply
        return marshal.dumps(("started", spaces.model_dump_json(), time_limit, encode(first), attributes))
    return marshal.dumps(("outcome", _pack(reply[0]), *reply[1:-1], _pack(reply[-1])))


def decode(data: bytes) -> Reply:
    kind, *fields = marshal.loads(data)
    if kind == "crash":
        return Crash(*fields)
    if kind == "started":
        first: Any = decode(fields[2])
        return Started(Spaces.model_validate_json(fields[0]), fields[1], first, fields[3])
    parts, reward, terminated, truncated, numbers, names, agents = fields
    return _unpack(parts), reward, terminated, truncated, numbers, names, _unpack(agents)


def _pack(arrays: Sequence[Array]) -> list[Any]:
    return [(array.tobytes(), array.dtype.str, array.shape) for array in arrays]


def _unpack(packed: list[Any]) -> list[Array]:
    return [np.frombuffer(raw, dtype).reshape(shape) for raw, dtype, shape in packed]
