"""Keeps a sender process alive for each tracker, so that none can slow the coordinator down or make it fail."""

import os
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import psutil
from pydantic import BaseModel

from muster.coordinator.tracking.contract import Assignment, Json
from muster.coordinator.tracking.sender import Order, Report
from muster.core.config.code import hide_in_text
from muster.core.data.folder import RunFolder
from muster.core.system.processes import Spawned, describe_exit
from muster.policy.runtime.experiment import Experiment

SEND_SECONDS = 5.0
SILENCE_SECONDS = 20.0
"""At the run's end, a sender that neither reports nor computes for this long is given up."""
_LAST_SECONDS, _INTERRUPTED_SECONDS = 120.0, 30.0
"""The longest wait at the run's end, however well a tracker is catching up."""
_LONGEST_PAUSE_SECONDS = 300.0
"""The pause between senders that fail in a row doubles up to this."""
_SECRET_VARIABLE = re.compile(r"(WANDB|MLFLOW|DATABRICKS)_\w*(KEY|TOKEN|PASSWORD|SECRET)")


def start_trackers(
    experiment: Experiment, folder: RunFolder, run: str, sync_journal: Callable[[], None], notice: Callable[[str], None]
) -> list["Tracker"]:
    def settled_size() -> int:
        size = folder.progress()
        sync_journal()  # a row is committed before it is written
        return size

    tracking, axis = experiment.settings.tracking, "updates" if experiment.policy.pacing.updates else "env_steps"
    config = {key: value for key, value in experiment.json.items() if key != "tracking"}
    shared: Json = {"config": config, "folder": folder.path.resolve(), "run": run, "axis": axis}
    return [
        Tracker(name, Assignment(keywords=keywords, **shared), settled_size, notice)
        for name, keywords in (tracking.chosen if tracking else {}).items()
    ]


def finish_trackers(trackers: list["Tracker"], summary: Json) -> None:
    for tracker in trackers:
        tracker.finish(summary)
    for tracker in trackers:
        tracker.wait()


class Tracker:
    def __init__(
        self, name: str, assignment: Assignment, settled_size: Callable[[], int], notice: Callable[[str], None]
    ) -> None:
        """Start sending. `settled_size` returns the bytes of `metrics.jsonl` that no crash can take back."""
        self._name, self._assignment, self._settled_size, self._notice = name, assignment, settled_size, notice
        self._summary: Json | None = None
        self._ending, self._spawning = threading.Event(), threading.Lock()
        self._sender: Spawned | None = None
        self._is_closed = False
        self._last, self._address, self._ended_at = Report(state="idle"), "", 0.0
        self._reports = 0
        self._thread = threading.Thread(target=self._keep_sending, name=name, daemon=True)
        self._thread.start()

    def finish(self, summary: Json) -> None:
        """Have the last rows and the summary sent. This returns at once."""
        self._summary, self._ended_at = summary, time.monotonic()
        self._ending.set()

    def wait(self) -> None:
        """Wait a while for `finish` to be done, and tell the user if it is not."""
        is_hurried = self._summary is not None and self._summary["stop_reason"] == "interrupted"
        latest = self._ended_at + (_INTERRUPTED_SECONDS if is_hurried else _LAST_SECONDS)
        seen, seen_at = self._activity(), time.monotonic()
        self._thread.join(min(SEND_SECONDS, SILENCE_SECONDS))
        if self._thread.is_alive():
            self._say("training has ended, and the last rows are being sent.")
        while self._thread.is_alive() and time.monotonic() < latest:
            if (activity := self._activity()) != seen:
                seen, seen_at = activity, time.monotonic()
            elif time.monotonic() - seen_at > SILENCE_SECONDS:
                break
            self._thread.join(0.1)
        self.close()
        if self._last.state != "finished":
            cause = self._last.text if self._last.state == "failed" else "It took too long."
            self._say(f"it lacks the end of this run. {cause}\nTo send the rest, use --resume with this run's --dir.")

    def close(self) -> None:
        with self._spawning:
            self._is_closed = True
            self._ending.set()
            if self._sender is not None:
                self._sender.end()
        self._thread.join()

    def _activity(self) -> tuple[int, int]:
        """Return the reports so far, and the sender's whole CPU seconds: on a busy machine it is slow to start."""
        with suppress(psutil.Error):
            if (sender := self._sender) is not None:
                return self._reports, int(psutil.Process(sender.pid).cpu_times().user)
        return self._reports, 0

    def _keep_sending(self) -> None:
        pause, is_last_try = SEND_SECONDS, False
        while not is_last_try:
            started, is_last_try = time.monotonic(), self._ending.is_set()
            with self._spawning:
                if self._is_closed:
                    return
                self._sender = sender = Spawned("muster.coordinator.tracking.sender", self._name, os.getpid())
            self._follow(sender)
            with self._spawning:
                self._sender = None
                sender.end()
            with suppress(OSError), sender:  # which closes its pipes
                pass
            if self._is_closed or self._last.state == "finished":
                return
            if self._last.state != "failed":
                self._last = Report(state="failed", text=f"Its sender {describe_exit(sender.returncode)}.")
            if time.monotonic() - started > _LONGEST_PAUSE_SECONDS:  # so this is a new outage
                pause = SEND_SECONDS
            if pause == SEND_SECONDS and not self._ending.is_set():
                self._say(f"{self._last.text}\nTraining goes on, and the rows are sent once it works.")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)
            self._ending.wait(pause)

    def _follow(self, sender: Spawned) -> None:
        """Answer the sender's reports until it has finished, failed or died."""

        def tell(message: BaseModel) -> None:
            assert sender.stdin is not None
            sender.stdin.write(f"{message.model_dump_json()}\n".encode())
            sender.stdin.flush()

        with suppress(OSError, ValueError):
            tell(self._assignment)
            for report in map(Report.model_validate_json, sender.stdout or ()):
                self._last, self._reports = report, self._reports + 1
                if report.state in ("finished", "failed"):
                    return
                if report.state == "open" and report.text != self._address:
                    self._address = report.text
                    self._say(f"this run goes to {report.text}")
                if report.state == "idle":
                    self._ending.wait(SEND_SECONDS)
                summary = self._summary  # first, so that the size includes the last row
                tell(Order(size=self._settled_size(), summary=summary))

    def _say(self, text: str) -> None:
        secrets = [value for name, value in os.environ.items() if value and _SECRET_VARIABLE.fullmatch(name)]
        self._notice(f"tracking.{self._name}: {hide_in_text(text, secrets)}")
