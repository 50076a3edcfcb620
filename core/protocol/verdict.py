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


def restarts(summary: Summary) -> str | None:
    """Say how often each role was restarted. Return None if none was."""
    named = ", ".join(f"{name} {count:,}" for name, count in summary.restarts_by_name.items())
    return f"Restarts: {summary.restarts:,}{f' ({named})' if named else ''}." if summary.restarts else None


def best_scores(summary: Summary) -> str:
    """Say what the best policy scored: on fresh seeds if it has played those, and when it was picked."""

    def scores(mean_return: float | None, value: float | None) -> str:
        if summary.eval_score == "eval_return":
            return score(mean_return)
        return f"{summary.eval_score} {score(value)} and a return of {score(mean_return)}"

    picked = scores(summary.best_eval_return, summary.best_eval_score)
    if summary.final_eval is None:
        return picked
    fresh = scores(summary.final_eval_return, summary.final_eval_score)
    return f"{fresh} on {len(summary.final_eval['seeds']):,} fresh episodes ({picked} when it was picked)"


def score(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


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
