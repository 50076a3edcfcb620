"""The latest things that have happened to a run, each with its time. The journal keeps them across restarts."""

import itertools
import logging
import time
from collections import deque

from muster.coordinator.records.journal import Journal
from muster.core.protocol.status import Notice

log = logging.getLogger(__name__)

_KEPT = 50


class Notices:
    def __init__(self, incarnation: str, journal: Journal, is_resumed: bool) -> None:
        self.latest = deque(journal.notices() if is_resumed else [], maxlen=_KEPT)
        self._journal, self._is_committed = journal, False
        self._ids = (f"{incarnation}.{serial}" for serial in itertools.count())

    def add(self, text: str) -> None:
        log.info("%s", text)
        self.latest.append(Notice(id=next(self._ids), text=text, time=time.time()))
        self._is_committed = False

    def commit(self) -> None:
        if not self._is_committed:
            self._journal.put_notices(self.latest)
            self._is_committed = True
