"""A job's child processes on one machine. One that crashes is brought back."""

from collections.abc import Callable
from typing import Any

from muster.entry.launch.children import Child, Farewell, end_all, wait_for_any
from muster.entry.engines.job import Job

_DISMISSAL_SECONDS = 3.0


class Node:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.is_ending = False
        """Once it is, a crash is the scheduler's doing."""
        self._children: list[Child] = []

    def start(self, name: str, main: Callable[..., Farewell], *arguments: Any) -> None:
        lease = self.job.config["system"]["heartbeat_timeout_seconds"]
        self._children.append(Child(name, main, *arguments, lease_seconds=lease))

    def farewells(self, seconds: float) -> dict[str, Farewell]:
        gone = {}
        for child in wait_for_any(self._children, seconds):
            farewell = child.farewell()
            if farewell is None or farewell.exit_status > 128:
                farewell = self._restart(child)
            if farewell is not None:
                self._children.remove(child)
                gone[child.name] = farewell
        return gone

    def close(self) -> None:
        end_all(self._children, _DISMISSAL_SECONDS)

    def _restart(self, child: Child) -> Farewell | None:
        """Or else say why not."""
        if self.is_ending:
            return Farewell(1, f"It {child.death} as the job was ending.")
        return child.restart(self.job.folder)
