"""How a collector and an env's process talk, over that process's standard input and output.

Calls go down as pickles. Replies come up as plain values, so nothing that an env sends is executed.
"""

import marshal
from typing import IO

import numpy as np

from muster.collector.envs.gym_adapter import Crash, Outcome, Started
from muster.collector.managers.manager import Reply
from muster.core.data.spaces import Spaces


def send(pipe: IO[bytes], data: bytes) -> None:
    pipe.write(len(data).to_bytes(8, "little") + data)
    pipe.flush()


def receive(pipe: IO[bytes]) -> bytes | None:
    """None once the other side has gone."""
    size = int.from_bytes(pipe.read(8), "little")
    data = pipe.read(size)
    return data if size and len(data) == size else None


def encode(reply: Reply) -> bytes:
    if isinstance(reply, Crash):
        return marshal.dumps(("crash", *reply))
    if isinstance(reply, Started):
        return marshal.dumps(("started", reply.spaces.model_dump_json(), reply.time_limit, encode(reply.first)))
    return marshal.dumps(("outcome", [(part.tobytes(), part.dtype.str, part.shape) for part in reply[0]], *reply[1:]))


def decode(data: bytes) -> Reply:
    kind, *fields = marshal.loads(data)
    if kind == "crash":
        return Crash(*fields)
    if kind == "started":
        first: Outcome = decode(fields[2])  # type: ignore[assignment]
        return Started(Spaces.model_validate_json(fields[0]), fields[1], first)
    parts, reward, terminated, truncated, numbers, names = fields
    arrays = [np.frombuffer(raw, dtype).reshape(shape) for raw, dtype, shape in parts]
    return arrays, reward, terminated, truncated, numbers, names
