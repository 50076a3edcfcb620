"""Shows a run's progress: live on a terminal, and as plain lines anywhere else."""

import os
import re
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from muster.core.protocol.status import Notice, Status, Summary
from muster.core.protocol.verdict import best_scores, cautions, command_line, ending, restarts, score, speed, verdict
from muster.core.system.timing import shares_of

_LINE_SECONDS = 5.0
_LISTED_NOTICES = 5
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        """Set up the display. A `quiet` one shows only notices, on standard error."""
        self.has_lost_reader = False
        """True once standard output cannot be written: its pipe or its terminal has closed."""
        self._quiet = quiet
        self._live = Live(auto_refresh=False, transient=True) if sys.stdout.isatty() and not quiet else None
        self._seen: list[str] = []
        self._line_at = time.monotonic()
        self._version: int | None = None
        self._score: float | None = None

    def close(self) -> None:
        if self._live is not None:
            with self._writing():
                self._live.stop()

    def say(self, text: str) -> None:
        with self._writing():
            if self._live is not None:
                self._live.console.print(Text(printable(text)), soft_wrap=True)
            else:
                print(printable(text), flush=True)

    def announce(self, text: str) -> None:
        if not self._quiet:
            self.say(text)

    def show(self, status: Status) -> None:
        tell = print_error if self._quiet else self.say
        for notice in status.notices:
            if notice.id not in self._seen and notice.id.startswith(status.incarnation):
                tell(_dated(notice))
        self._seen = [notice.id for notice in status.notices]
        if self._quiet or status.phase == "ended":
            return
        if self._live is not None:
            with self._writing():
                self._live.start()
                self._live.update(_panel(status), refresh=True)
        elif status.eval_return != self._score or time.monotonic() - self._line_at >= _LINE_SECONDS:
            is_waiting = status.version == self._version and status.eval_return == self._score
            remark = _trouble(status) or (f"waiting for {status.waiting_for}" if is_waiting else "")
            self.say(f"{headline(status)}  {remark}".rstrip())
            self._line_at, self._version, self._score = time.monotonic(), status.version, status.eval_return

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError:
            self.has_lost_reader = True
            _discard_output(sys.stdout)

    def conclude(self, status: Status) -> Summary:
        self.show(status)
        self.close()
        if status.stop_reason != "failed":
            self.announce(outcome(status))
        return Summary(**status.model_dump(include=set(Summary.model_fields)))


def print_error(text: str) -> None:
    """Print to standard error, which may have lost its reader."""
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:
        _discard_output(sys.stderr)


def _discard_output(stream: TextIO) -> None:
    """Point a broken stream at the null device, so that later writes and Python's flush at exit succeed."""
    with Path(os.devnull).open("wb") as null:
        os.dup2(null.fileno(), stream.fileno())


def printable(text: str) -> str:
    """Replace control characters, so that text from users and envs cannot steer the terminal."""
    return _CONTROL_CHARACTERS.sub("?", text)


def table_text(titles: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Lay rows out in columns, without cutting or wrapping them to fit a terminal."""
    lines = [list(map(str, row)) for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def headline(status: Status) -> str:
    return (
        f"{status.seconds:6.1f} s  {_done(status)}  "
        f"return {score(status.episode_return)}  eval {score(status.eval_return)}  "
        f"best {score(status.best_eval_return)}"
    )


def _done(status: Status) -> str:
    if status.updates and not status.env_steps:
        return f"{status.updates:,} updates"
    return f"{status.env_steps:,} steps  {_rate(speed(status))}/s"


def outcome(summary: Summary) -> str:
    if summary.updates and not summary.env_steps:
        work = f"{summary.updates:,} updates in {summary.seconds:.1f} s"
    else:
        work = f"{summary.env_steps:,} env steps in {summary.seconds:.1f} s ({_rate(summary.steps_per_second)} steps/s)"
    lines = [f"{ending(summary)} after {work}."]
    lines += (f"  {line}" for line in _counts(summary))
    if summary.bottleneck is not None:
        for role in ("collector", "learner"):
            shares = (f"{phase} {share:.0%}" for phase, share in shares_of(summary.phase_seconds, role).items())
            lines.append(f"  {role.capitalize()} time: {', '.join(shares)}.")
        lines.append(f"  {summary.bottleneck}")
    if summary.version > 0:
        lines.append(f"  Curves: {command_line('muster', 'status', summary.dir, '--serve')}")
    if summary.kept_steps:
        lines.append(f"  Its {summary.kept_steps:,} kept steps: {command_line('muster', 'episodes', summary.dir)}")
    lines += cautions(summary)
    if summary.meets_constraints:
        costs = {name: value for name, value in (summary.final_eval or {}).items() if name.startswith("eval_cost/")}
        listing = "".join(f" {name} is {value:.4g}." for name, value in costs.items())
        lines.append(f"The best policy meets policy.constraints.{listing}")
    if summary.best_eval_return is not None:
        lines.append(f"Best policy, which scored {best_scores(summary)}: {Path(summary.dir, 'best.safetensors')}")
    elif summary.version >= 0:
        lines.append(f"Final policy: {Path(summary.dir, 'final.safetensors')}")
    if summary.stop_reason == "interrupted":
        lines.append("To continue, run the same command with --resume.")
    return "\n".join(lines)


def _counts(summary: Summary) -> Iterator[str]:
    """Yield lines on the simulator's calls, the ends of episodes, the costs and the restarts, where there are any."""
    if steps := summary.simulator_steps:
        budget = f" of {summary.simulator_budget:,}" if summary.simulator_budget else ""
        yield f"Simulator calls, evaluation included: {steps:,}{budget} steps and {summary.simulator_resets:,} resets."
    if ends := [f"{count:,} {end}" for end, count in summary.episode_ends.items() if count]:
        yield f"Training episodes: {', '.join(ends)}."
    for key, cost in summary.costs.items():
        if cost.last is not None:
            judged = "breaks" if cost.last.is_over else "meets"
            cause = " by its failed episodes" if cost.last.is_over and cost.last.mean <= cost.limit else ""
            yield f"Last evaluation: {key} is {cost.last.mean:.4g}, and {judged} the limit of {cost.limit:g}{cause}."
    if text := restarts(summary):
        yield text


def print_status(status: Status) -> None:
    console = Console(width=None if sys.stdout.isatty() else 160)
    label, _, detail = verdict(status)
    lines = [f"{status.name} in {status.dir}: {label}", headline(status).strip()]
    if status.phase == "ended":
        lines += filter(None, [outcome(status), detail])
    else:
        lines += [detail or f"Waiting for {status.waiting_for}", *_counts(status), *cautions(status)]
    console.print(Text(printable("\n".join(lines))), soft_wrap=True)
    if status.workers and status.phase != "ended":
        table = Table("worker", "host", "pid", "transport", "envs", "steps/s", "lag", "restarts", "doing", box=None)
        for worker in status.workers:
            rate = None if worker.steps_per_second is None else _rate(worker.steps_per_second)
            doing = f"{'; '.join(worker.tasks)}: {worker.activity}" if worker.tasks else worker.activity
            identity = (worker.name, worker.host, worker.pid, worker.transport)
            cells = (*identity, worker.envs or None, rate, worker.lag, worker.restarts, doing)
            table.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in cells))
        console.print(table)
    if notices := status.notices[-_LISTED_NOTICES:]:
        lines = ["Latest notices:", *("  " + _dated(notice).partition("\n")[0] for notice in notices)]
        console.print(Text(printable("\n".join(lines))), soft_wrap=True)


def _panel(status: Status) -> Group:
    total = None if status.progress is None else 1.0
    trouble = _trouble(status)
    waiting = f"version {max(status.version, 0)}, {len(status.workers)} workers, waiting for {status.waiting_for}"
    if trouble:
        remark = Text(printable(trouble), style="yellow")
    else:
        remark = Text(printable(waiting), style="dim", no_wrap=True, overflow="ellipsis")
    bar = ProgressBar(total, status.progress or 0, width=60)
    return Group(bar, Text(), Text(headline(status).strip(), style="bold"), remark)


def _trouble(status: Status) -> str | None:
    label, tone, detail = verdict(status)
    return f"{label}. {detail}" if tone == "warning" else None


def _rate(steps_per_second: float) -> str:
    """Format a speed, so that a slow simulator's does not read as 0."""
    return f"{steps_per_second:,.0f}" if steps_per_second >= 10 else f"{steps_per_second:.2g}"


def _dated(notice: Notice) -> str:
    return notice.text if notice.time is None else f"{time.strftime('%X', time.localtime(notice.time))} {notice.text}"
