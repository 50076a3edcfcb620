"""The line between a worker, which talks to the coordinator, and its service, which does the tasks."""

import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from muster.core.config.code import Json
from muster.core.config.settings import SystemSettings
from muster.core.config.source import ConfigSource
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import ENV_RESTART, Calls, Notes, Recovery, Result, Seat, Task
from muster.core.system.errors import MusterError
from muster.core.system.timing import Stopwatch
from muster.worker.exchange import Exchange

log = logging.getLogger(__name__)

_MAX_NOTICE_LENGTH = 8000


class GaveUp(MusterError):
    """A wait was cut short because the worker is wrapping up, or its task is no longer wanted."""


@dataclass
class CallCounter:
    """Counts the calls of a collector's envs. Whoever makes a call counts it first, as it may never return."""

    steps: int = 0
    resets: int = 0
    id: str = field(default_factory=lambda: secrets.token_hex(6))

    def message(self) -> Calls | None:
        return Calls(counter=self.id, steps=self.steps, resets=self.resets) if self.steps or self.resets else None


class WorkerSignals:
    """What a service and its worker's heartbeat thread tell each other while the service works."""

    def __init__(self, calls: CallCounter | None = None) -> None:
        self.activity: str | Callable[[], str] = "starting"
        """What the service is doing, or a function that says so if it changes while the service is busy."""
        self.wrap_up = False
        """Whether the service should report what it has and return."""
        self.stopping = False
        """Whether the run needs no more training steps. It may still need an evaluation."""
        self.stopwatch = Stopwatch()
        self.calls = calls or CallCounter()
        self.time_limit: int | None = None
        """The most steps in an episode of a collector's envs, if the config or the env says."""
        self.last_env_failure = ""
        self._lock = threading.RLock()
        self._notices: deque[str] = deque(maxlen=50)
        self._warnings: dict[str, str] = {}
        self._topics: set[str] = set()
        self._env_restarts = self._failed_steps = 0
        self._unconfirmed: dict[str, Any] = {}

    def describe(self) -> str:
        activity = self.activity
        return (activity if isinstance(activity, str) else activity())[:200]

    def warn(self, text: str, *, topic: str | None = None, env_restart: bool = False) -> None:
        """Log here, and show on the coordinator's terminal. A `topic` is shown once a run, and again at its end."""
        if topic not in self._topics:
            log.info("%s", text)
        with self._lock:
            if topic is None:
                self._notices.append(text[:_MAX_NOTICE_LENGTH])
            else:
                self._topics.add(topic)
                self._warnings.setdefault(topic[:200], text[:_MAX_NOTICE_LENGTH])
            if env_restart:
                self._env_restarts += 1
                self._warnings.setdefault(ENV_RESTART, text.partition("\n")[0][:_MAX_NOTICE_LENGTH])

    def count_failed_step(self) -> None:
        with self._lock:
            self._failed_steps += 1

    def withdraw(self, topic: str) -> None:
        """Withdraw the warning on this topic, whichever worker has given it or will."""
        with self._lock:
            self._warnings[topic[:200]] = ""

    def wait(self, reason: str) -> None:
        if self.wrap_up:
            raise GaveUp(f"stopped {reason}")
        self.activity = reason
        time.sleep(0.2)

    def drain(self) -> dict[str, Any]:
        """Take what has happened since the last call, as a heartbeat's fields."""
        with self._lock:
            counts = {"env_restarts": self._env_restarts, "failed_steps": self._failed_steps}
            news = {"notices": list(self._notices), "warnings": self._warnings, **counts}
            self._notices.clear()
            self._warnings, self._env_restarts, self._failed_steps = {}, 0, 0
        return news

    @contextmanager
    def sending_news(self) -> Iterator[dict[str, Any]]:
        """Yield a request's news fields. The same news is yielded until a block ends without an error."""
        with self._lock:
            if not self._unconfirmed:
                news = self.drain()
                if any(news.values()):
                    self._unconfirmed = news | {"news": secrets.token_hex(8)}
            sent = self._unconfirmed
        yield sent
        with self._lock:
            if self._unconfirmed is sent:
                self._unconfirmed = {}

    @property
    def has_unconfirmed_news(self) -> bool:
        return bool(self._unconfirmed)


@dataclass(frozen=True)
class Assignment:
    """All that a service is built from."""

    config: Json
    """The coordinator's values, with the local config's code."""
    system: SystemSettings
    source: ConfigSource | None
    seat: Seat | None
    workspace: Path
    """The folder for logs and scratch files: the run folder if it is visible here, else a temporary one."""
    exchange: Exchange
    signals: WorkerSignals
    recovery: Callable[[], Recovery]
    swap_notes: Callable[[Notes, float], dict[str, str] | None]
    """Gives notes to the other learners, and waits at most so many seconds for theirs."""
    coordinator_url: str | None
    """The coordinator's URL, or None if it is in this process."""
    token: Callable[[], str | None]
    has_spaces: bool = True
    """Whether the run knows its spaces already."""
    provenance: Json = field(default_factory=dict)
    """What a snapshot that is made here says of its making."""


class Service(Protocol):
    """Does a worker's tasks. The worker calls `accept`, then `work` until they are finished, and `close` last."""

    @property
    def spaces(self) -> Spaces | None: ...

    @property
    def wants_task(self) -> bool: ...

    def accept(self, task: Task) -> None: ...

    def work(self) -> list[Result]:
        """Work until there is something to report, or room for another task."""

    def drop_tasks(self) -> None:
        """Forget the unfinished tasks: they failed, or their leases are gone."""

    def close(self) -> None: ...
