"""Writes metric rows to `metrics.jsonl` and to TensorBoard."""

import json
import time

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from muster.commander.rows import Row
from muster.core.folder import RunFolder
from muster.core.logs import tail


class Metrics:
    def __init__(self, folder: RunFolder, incarnation: int) -> None:
        folder.tensorboard.mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder.tensorboard / "events"), f".{incarnation}")
        self._lines = folder.metrics.open("ab", buffering=0)
        if not (end := tail(folder.metrics, 2**24)).endswith(b"\n"):  # a full disk may have left half a row
            self._lines.truncate(folder.metrics.stat().st_size - len(end.rpartition(b"\n")[2]))

    def write(self, row: Row) -> None:
        self._lines.write(json.dumps(row).encode() + b"\n")
        values = [
            Summary.Value(tag=name if "/" in name else f"{row['kind']}/{name}", simple_value=value)
            for name, value in row.items()
            if isinstance(value, int | float) and name != "env_steps"
        ]
        self._events.write_event(Event(wall_time=time.time(), step=row["env_steps"], summary=Summary(value=values)))

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._lines.close()
        self._events.close()
