"""Pickles a user's objects, classes and lambdas included, for a parent to send to its own child."""

import io
import marshal
from types import CodeType
from typing import Any

import cloudpickle


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def parcel(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
