"""Writes metric rows to `metrics.jsonl` and to TensorBoard, and makes that file agree with the journal."""

import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event, SessionLog

from muster.commander.ledger import Ledger
from muster.commander.rows import Row, is_recorded
from muster.coordinator.records.history import parse_row
from muster.coordinator.records.scalars import scalars
from muster.core.data.folder import RunFolder
from muster.core.system.files import sync_descriptor
from muster.core.system.logs import tail

_REPAIRED_BYTES = 2**24


class Metrics:
    def __init__(self, folder: RunFolder, ledger: Ledger, latest: list[str], *, is_offline: bool = False) -> None:
        """Open `metrics.jsonl`, and repair its end so that it closes with `latest`, the journal's rows.

        After a crash the file may lack those rows, or have later ones that the journal never committed.
        """
        self._is_offline = is_offline
        folder.tensorboard.mkdir(exist_ok=True)
        self._events = EventsWriter(str(folder.tensorboard / "events"), f".{ledger.incarnations + 1}")
        self._unshown: deque[tuple[float, Row]] = deque()
        self._lines = folder.metrics.open("ab", buffering=0)
        wanted = [f"{text}\n".encode() for text in latest]
        found, end = _unsettled_end(folder.metrics, ledger, set(wanted)), b"".join(wanted)
        if not end.startswith(found):
            self._lines.truncate(folder.metrics.stat().st_size - len(found))
            self._events.write_event(  # TensorBoard then forgets what it has from that step on
                Event(wall_time=time.time(), step=ledger.learned_steps + 1, session_log=SessionLog(status="START"))
            )
            found = b""
        self._lines.write(end[len(found) :])

    def write(self, row: Row, text: str) -> None:
        self._lines.write(f"{text}\n".encode())
        self._unshown.append((time.time(), row))

    def flush(self) -> None:
        """Give TensorBoard the new rows. This waits for the disk, so call it outside the coordinator's lock."""
        if self._unshown:
            while self._unshown:
                self._events.write_event(_event_of(*self._unshown.popleft(), is_offline=self._is_offline))
            self._events.flush()

    def sync(self) -> None:
        sync_descriptor(self._lines.fileno())

    def close(self) -> None:
        self._lines.close()
        with suppress(OSError):  # on a full disk, the run has failed for that already
            self.flush()
        self._events.close()


def _event_of(wall_time: float, row: Row, *, is_offline: bool) -> Event:
    event = Event(wall_time=wall_time, step=row.get("updates", 0) if is_offline else row["env_steps"])
    for name, value in scalars(row).items():
        event.summary.value.add(tag=name, simple_value=value)
    return event


def find_evaluation(path: Path, version: int) -> Row | None:
    with path.open("rb") as file:
        rows = (parse_row(line) for line in file if b'"eval"' in line)
        return next((row for row in rows if (row.get("kind"), row.get("version")) == ("eval", version)), None)


def _unsettled_end(path: Path, ledger: Ledger, latest: set[bytes]) -> bytes:
    """Return the end of the file, from after the last whole row that the run accepted before its `latest` rows."""
    lines = tail(path, _REPAIRED_BYTES).splitlines(keepends=True)
    for index in reversed(range(len(lines))):
        line = lines[index]
        if line.endswith(b"\n") and line not in latest and is_recorded(parse_row(line), ledger):
            return b"".join(lines[index + 1 :])
    return b"".join(lines if path.stat().st_size <= _REPAIRED_BYTES else lines[1:])
