"""Puts a run's status into words. The dashboard, `muster status` and the terminal all show these."""

import shlex
import subprocess
import sys
from collections.abc import Iterator
from typing import Literal, NamedTuple

from muster.core.protocol.status import Status, Summary

_ENDINGS = {
    "eval_return": "Reached stop.eval_return",
    "eval_score": "Reached stop.eval_score",
    "interrupted": "Interrupted",
    "failed": "Failed",
}


class Verdict(NamedTuple):
    label: str
    tone: Literal["good", "plain", "warning", "bad"]
    detail: str | None = None
    """What a user has to know if all is not well."""


def verdict(status: Status) -> Verdict:
    match status.state:
        case "running":
            return Verdict("Running", "good")
        case "starting" | "stopping":
            return Verdict(status.state.capitalize(), "plain", f"Waiting for {status.waiting_for}")
        case "stalled":
            detail = f"No progress for {duration(status.stalled_seconds or 0)}. Waiting for {status.waiting_for}"
            return Verdict("Stalled", "warning", detail)
        case "not answering":
            return Verdict("Not answering", "bad", "No coordinator answers. This is the last state that it wrote down.")
    return Verdict(ending(status), "bad" if status.stop_reason == "failed" else "plain", status.error)


def ending(summary: Summary) -> str:
    reason = summary.stop_reason or "interrupted"
    return _ENDINGS.get(reason, f"Used up stop.{reason}")


def cautions(summary: Summary) -> Iterator[str]:
    """Yield the run's warnings, after a note on skipped evaluations, which are too common to be a warning."""
    if summary.skipped_evaluations:
        yield f"Evaluations skipped, as the one before was still being played: {summary.skipped_evaluations:,}."
    yield from (f"Warning: {warning}" for warning in summary.warnings)


def speed(status: Status) -> float:
    """Return env steps per second: the recent speed while the run lasts, and the average once it has ended."""
    recent = status.recent_steps_per_second
    return status.steps_per_second if recent is None else recent


def duration(total: float) -> str:
    hours, minutes, seconds = int(total // 3600), int(total // 60 % 60), int(total % 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min {seconds} s" if minutes else f"{seconds} s"


def command_line(*words: object) -> str:
    """Quote a command so that it can be pasted into this machine's shell."""
    join = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
    return join([str(word) for word in words])
