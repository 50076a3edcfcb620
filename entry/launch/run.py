"""The one loop that follows a run: it shows progress, hands out metric rows, and passes on a stop or a failure."""

import json
import signal
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Protocol

from easydict import EasyDict

from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Dispatch, Stop
from muster.core.protocol.status import Status, Summary
from muster.core.system.errors import MusterError
from muster.core.system.processes import BROKEN_PIPE, HANG_UP, on_stop_signals
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.failures import stop_for
from muster.entry.terminal.display import Display, print_error

_ROW_SECONDS = 0.1
_STATUS_SECONDS = 0.5
_REMIND_SECONDS = 15.0


class Control(Protocol):
    def status(self) -> Status: ...
    def stop(self, message: Stop) -> Dispatch: ...


class Roles(ABC):
    """The roles of one run, wherever they are. Its coordinator has been started."""

    folder: RunFolder
    coordinator: Control
    metrics_offset = 0
    """The offset in `metrics.jsonl` of the first row that is written after this start."""

    @abstractmethod
    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        """Return the reports of roles that have gone for good since the last call, by name. Wait `seconds` for one."""

    def close(self) -> None:  # noqa: B027
        """Release whatever the roles still hold, once the run has ended."""

    def on_first_answer(self) -> None:  # noqa: B027
        """React to the coordinator's first answer, when its address is in the run folder."""

    def on_signal(self) -> None:  # noqa: B027
        """React to a signal from within its handler, before the stop is sent."""


def signal_error(exit_status: int) -> BaseException:
    """Return the exception that tells a Python caller of a signal, once the run is checkpointed."""
    return KeyboardInterrupt() if exit_status == 128 + signal.SIGINT else SystemExit(exit_status)


class Run:
    """A run in progress.

    Leaving its `with` block stops it with a checkpoint, and raises its failure if the caller has not met that yet.
    """

    def __init__(self, roles: Roles, display: Display) -> None:
        self.dir = roles.folder.path
        self._roles, self._display = roles, display
        self._stop: Stop | None = None
        self._outcome: Summary | BaseException | None = None
        self._has_raised_failure = False
        self._rows: deque[bytes] = deque()
        self._offset = roles.metrics_offset
        self._asked_at, self._heard_at, self._has_answered = 0.0, time.monotonic(), False

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if self._outcome is None:
            self.stop()
            self.wait()
        if isinstance(self._outcome, Summary) and self._outcome.error is not None and not self._has_raised_failure:
            if error_type is None:
                self.result()
            else:  # the block's own exception goes on, and this may be its cause
                print_error(f"The run in {self.dir} failed: {self._outcome.error}")

    def metrics(self) -> Iterator[dict[str, Any]]:
        """Yield each new row of `metrics.jsonl` once, until the run has ended. Then raise whatever `result` would."""
        while self._rows or self._read_rows() or self._outcome is None:
            if self._rows:
                yield json.loads(self._rows.popleft())
            else:
                with on_stop_signals(self._on_signal):
                    self._advance(_ROW_SECONDS)
        self.result()

    def stop(self) -> None:
        """Ask the run to checkpoint and end. It returns at once."""
        self.interrupt(None)
        with suppress(MusterError):  # it is asked again until it has ended
            if self._stop is not None and self._outcome is None:
                self._roles.coordinator.stop(self._stop)

    def result(self) -> dict[str, Any]:
        """Wait for the end, and return what `summary.json` holds. Raises if the run failed or got a signal."""
        summary = self.wait()
        if summary.error is not None:
            self._has_raised_failure = True
            raise ExitReport(summary.exit_status, summary.error, summary.is_machine_fault).error()
        if summary.exit_status:
            raise signal_error(summary.exit_status)
        result: dict[str, Any] = EasyDict(summary.model_dump())
        return result

    # For Muster's own commands

    def wait(self, *, handles_signals: bool = True) -> Summary:
        """Wait for the end, and return the summary, even of a failed run. Ctrl-C stops the run; a second kills it."""
        with on_stop_signals(self._on_signal if handles_signals else None):
            while self._outcome is None:
                self._advance(_STATUS_SECONDS)
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def interrupt(self, signal: int | None) -> None:
        """Note that the run is to stop, without sending anything yet. This is safe in a signal handler."""
        self._stop = self._stop or Stop(signal=signal)

    def _on_signal(self, number: int) -> None:
        if self._stop is not None and number != HANG_UP:  # both the shell and the kernel may send a hang-up
            raise KeyboardInterrupt
        self.interrupt(number)
        self._roles.on_signal()

    def _advance(self, seconds: float) -> None:
        if self._display.has_lost_reader:
            self.interrupt(BROKEN_PIPE)
        try:
            reports = self._roles.exit_reports(seconds)
            if COORDINATOR not in reports:
                self._stop = self._stop or stop_for(reports)
                self._ask()
            elif reports[COORDINATOR].exit_status:
                raise reports[COORDINATOR].error()
            else:
                self._outcome = self._display.conclude(Status.model_validate_json(reports[COORDINATOR].text))
        except BaseException as error:
            self._outcome = error
            raise
        finally:
            if self._outcome is not None:
                self._display.close()
                self._roles.close()

    def _ask(self) -> None:
        """Pass any stop on to the coordinator, and show its status."""
        if time.monotonic() - self._asked_at < _STATUS_SECONDS and self._stop is None:
            return
        self._asked_at = time.monotonic()
        try:
            if self._stop is not None:
                self._roles.coordinator.stop(self._stop)
            status = self._roles.coordinator.status()
        except MusterError as error:  # briefly, while the coordinator starts, is brought back or has just ended
            if time.monotonic() - self._heard_at >= _REMIND_SECONDS:
                self._heard_at = time.monotonic()
                self._display.say(f"Waiting for the coordinator. Ctrl-C twice kills the run. {error}")
            return
        if not self._has_answered and status.phase != "ended":
            self._roles.on_first_answer()
        self._has_answered, self._heard_at = True, time.monotonic()
        self._display.show(status)

    def _read_rows(self) -> bool:
        """Read new whole lines, and return whether there were any. A restarted coordinator finishes a cut line."""
        with suppress(FileNotFoundError), self._roles.folder.metrics.open("rb") as file:  # a job may still be queued
            file.seek(self._offset)
            self._rows += (line for line in file.readlines(2**20) if line.endswith(b"\n"))
        self._offset += sum(map(len, self._rows))
        return bool(self._rows)
