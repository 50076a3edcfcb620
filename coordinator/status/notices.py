"""The latest things that have happened to a run, each with its time."""

import itertools
import logging
import time
from collections import deque
from contextlib import suppress

from muster.core.data.folder import RunFolder, read_record
from muster.core.protocol.status import Notice, Status
from muster.core.system.errors import DamagedFile

log = logging.getLogger(__name__)

_KEPT = 50


class Notices:
    def __init__(self, incarnation: str) -> None:
        self.latest: deque[Notice] = deque(maxlen=_KEPT)
        self._ids = (f"{incarnation}.{serial}" for serial in itertools.count())

    def add(self, text: str) -> None:
        log.info("%s", text)
        self.latest.append(Notice(id=next(self._ids), text=text, time=time.time()))

    def carry_on(self, folder: RunFolder, env_steps: int) -> None:
        """Load the notices of a coordinator that crashed, which may tell why, and announce the restart."""
        with suppress(DamagedFile):
            self.latest.extend(read_record(folder.status, Status).notices)
        self.add(f"The coordinator has restarted, after it ended unexpectedly. It goes on from env step {env_steps:,}.")
