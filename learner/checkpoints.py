"""Writes a trainer's whole state to the exchange, and reads the newest whole one back.

A checkpoint is a main file, and a file for each `Segment` in the state. A segment whose stamp has not changed
keeps its file from one checkpoint to the next, so a large replay is not written again each time.
"""

from collections.abc import Sequence
from typing import Any

from muster.core.data.archive import Format, Segment
from muster.core.data.file_names import file_name
from muster.core.protocol.messages import Checkpoint
from muster.core.system.errors import DamagedFile, Fatal
from muster.learner.private_state import with_layout
from muster.worker.exchange import Exchange
from muster.worker.service import WorkerSignals

FORMAT = Format("checkpoint", 2, upgrades={1: with_layout})
_SEGMENT_FORMAT = Format("checkpoint segment", 1)
_FILE, _STAMP = "$file", "$stamp"

_Known = dict[tuple[str, int], str]
"""The file of each segment, by its place in the tree and its stamp."""


class Checkpoints:
    def __init__(self, exchange: Exchange, signals: WorkerSignals) -> None:
        self._exchange, self._signals = exchange, signals
        self._known: _Known = {}
        self._main: str | None = None

    def confirm(self, newest: str | None) -> None:
        """Forget the segment files unless ours is the `newest` accepted checkpoint: others get removed."""
        if newest != self._main:
            self._known = {}

    def save(self, task: str, state: dict[str, Any]) -> Checkpoint:
        label = f"v{state['version']}"
        known: _Known = {}

        def store(value: Any, path: str) -> Any:
            if isinstance(value, Segment):
                if (name := self._known.get((path, value.stamp))) is None:
                    name = file_name("checkpoints", task, f"{label}-{len(known)}")
                    self._exchange.write(name, _SEGMENT_FORMAT.dump(value.tree))
                known[path, value.stamp] = name
                return {_FILE: name, _STAMP: value.stamp}
            if isinstance(value, dict):
                return {key: store(item, f"{path}/{key}") for key, item in value.items()}
            return value

        main = self._exchange.write(file_name("checkpoints", task, label), FORMAT.dump(store(state, "")))
        self._main, self._known = main, known
        return Checkpoint(version=state["version"], files=[main, *known.values()])

    def load_newest(self, checkpoints: Sequence[Checkpoint]) -> dict[str, Any] | None:
        """Return the state in the newest undamaged checkpoint, or None if the run has none yet."""
        problems = []
        for checkpoint in checkpoints:
            main = self._main = checkpoint.files[0]
            self._known = {}
            try:
                state: dict[str, Any] = self._fetch(FORMAT.load(self._exchange.read(main), main), "", checkpoint)
            except DamagedFile as error:
                problems.append(str(error))
                continue
            if problems:
                self._signals.warn(
                    f"{' '.join(problems)} Going on from the checkpoint of version {checkpoint.version}."
                )
            return state
        if problems:
            raise Fatal(f"No checkpoint can be read. {' '.join(problems)} Start a new run with policy.init_from.")
        return None

    def _fetch(self, value: Any, path: str, checkpoint: Checkpoint) -> Any:
        if not isinstance(value, dict):
            return value
        if _FILE not in value:
            return {key: self._fetch(item, f"{path}/{key}", checkpoint) for key, item in value.items()}
        if (name := value[_FILE]) not in checkpoint.files:
            raise DamagedFile(f"{checkpoint.files[0]} names a file that is not its own.")
        self._known[path, value[_STAMP]] = name
        return _SEGMENT_FORMAT.load(self._exchange.read(name), name)
