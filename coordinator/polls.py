"""Holds workers' long polls until a task or the wanted notes are ready."""

import threading
from dataclasses import dataclass, field

from muster.commander.commander import Commander
from muster.core.protocol.messages import Notes, Task


@dataclass
class Parked:
    """A poll that waits for a task, or for notes."""

    notes: Notes | None
    woken: threading.Event = field(default_factory=threading.Event)
    task: Task | None = None


class Polls:
    """The waiting polls, served longest-waiting first. Use it under the coordinator's lock."""

    def __init__(self, commander: Commander) -> None:
        self._commander = commander
        self._learners: dict[str, Parked] = {}
        self._collectors: dict[str, Parked] = {}

    def park(self, worker: str, parked: Parked) -> None:
        (self._learners if worker in self._commander.learners else self._collectors)[worker] = parked

    def wake(self, worker: str, only: Parked | None = None) -> None:
        """End a worker's waiting poll. If `only` is given, end it only if it is that poll, and not a newer one."""
        for queue in (self._learners, self._collectors):
            if worker in queue and (only is None or queue[worker] is only):
                queue.pop(worker).woken.set()

    def wake_all(self) -> None:
        for worker in [*self._learners, *self._collectors]:
            self.wake(worker)

    def serve(self) -> list[str]:
        """Wake the polls whose wait is over, and return the workers that got a task.

        There may be thousands of collectors, so they are asked only for as long as there is work for any.
        """
        commander = self._commander
        served = [worker for worker, parked in list(self._learners.items()) if self._offer(worker, parked)]
        for worker in list(self._collectors):
            if not commander.has_work_for_collectors:
                break
            if self._offer(worker, self._collectors[worker]):
                served.append(worker)
        return served

    def _offer(self, worker: str, parked: Parked) -> bool:
        if parked.notes is None:
            parked.task = self._commander.next_task(worker)
            is_over = parked.task is not None
        else:
            found = self._commander.swap_notes(parked.notes)
            is_over = found is None or found.keys() >= set(parked.notes.wanted)
        if is_over:
            self.wake(worker)
        return parked.task is not None
