"""The process that talks to one tracker: `NAME COORDINATOR_PID`. It sends the lines of `metrics.jsonl` that it lacks.

It reads an `Assignment`, and then writes a `Report` and reads an `Order` in turns, each as a line of JSON.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator
from itertools import islice
from typing import BinaryIO, Literal

from pydantic import BaseModel

from muster.coordinator.records.history import parse_row
from muster.coordinator.records.scalars import scalars
from muster.coordinator.tracking.contract import BATCH_ROWS, Assignment, Json, Point, TrackedRun
from muster.core.data.folder import RunFolder
from muster.core.system.processes import abandon, exit_with_parent, own_mark


class Report(BaseModel):
    state: Literal["open", "sending", "idle", "finished", "failed"]
    text: str = ""
    """The tracked run's address, or the cause of a failure."""


class Order(BaseModel):
    size: int
    """The bytes of `metrics.jsonl` that no crash can take back."""
    summary: Json | None
    """Given once the run has ended."""


def send(run: TrackedRun, assignment: Assignment, report: Callable[[Report], Order]) -> None:
    order = report(Report(state="open", text=run.address))
    with RunFolder(assignment.folder).metrics.open("rb") as file:
        points = _points(file, lambda: order.size, run.lines, assignment.axis)
        while True:
            batch = list(islice(iter(points.__next__, None), BATCH_ROWS))
            if batch:
                run.log(batch)
            elif order.summary is not None:
                return run.finish(order.summary)
            order = report(Report(state="sending" if len(batch) == BATCH_ROWS else "idle"))


def _points(file: BinaryIO, size: Callable[[], int], first: int, axis: str) -> Iterator[Point | None]:
    """Yield the rows from line `first` on, and None whenever the next is not yet whole within `size()` bytes."""
    number = 0
    while True:
        start = file.tell()
        line = file.readline(max(0, size() - start))
        if not line.endswith(b"\n"):
            file.seek(start)
            yield None
            continue
        if number >= first and (row := parse_row(line)).keys() >= {"kind", "seconds"}:
            yield Point(number, row.get(axis, 0), row["seconds"], scalars(row))
        number += 1


def _open(name: str, assignment: Assignment) -> TrackedRun:
    if name == "wandb":
        from muster.coordinator.tracking.wandb_run import WandbRun

        return WandbRun(assignment)
    from muster.coordinator.tracking.mlflow_run import MlflowRun

    return MlflowRun(assignment)


def main(name: str, coordinator_pid: str) -> None:
    gc.enable()
    exit_with_parent(int(coordinator_pid), own_mark())
    orders, reports = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "w", encoding="utf-8")
    for descriptor in (0, 1, 2):  # a library may ask for a key, or print one
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def report(news: Report) -> Order:
        print(news.model_dump_json(), file=reports, flush=True)
        return Order.model_validate_json(orders.readline())

    try:
        assignment = Assignment.model_validate_json(orders.readline())
        sys.argv[:] = [str(RunFolder(assignment.folder).config)]  # or Muster's git commit would pass for the user's
        send(_open(name, assignment), assignment, report)
        report(Report(state="finished"))
    except Exception as error:
        report(Report(state="failed", text=str(error) or repr(error)))
    finally:
        abandon(0, own_mark())


if __name__ == "__main__":
    main(*sys.argv[1:])
