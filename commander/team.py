"""The learners that do each learn task together. One learner alone is a team of one."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from muster.core.protocol.messages import LearnTask, Notes, Place, SaveTask


@dataclass
class Team:
    """Learners that share each task. When one leaves or drops a task, the team ends and all lose theirs."""

    id: str
    members: dict[str, str]
    """Each worker's name, in the order of their ranks."""
    untold: dict[str, LearnTask | SaveTask] = field(default_factory=dict)
    """Each member's copy of the current task, until that member asks for it."""
    unfinished: set[str] = field(default_factory=set)
    """The ids of the task copies that are handed out and not finished."""
    _notes: dict[str, str] = field(default_factory=dict)

    @property
    def is_idle(self) -> bool:
        return not (self.untold or self.unfinished)

    def begin(self, task: LearnTask | SaveTask, ids: Iterator[str]) -> None:
        """Start a task: rank 0 gets the task itself, and each other rank a copy with a lease of its own."""
        names, self._notes = list(self.members.values()), {}
        for rank, worker in enumerate(self.members):
            place = Place(group=self.id, rank=rank, members=names) if len(names) > 1 else None
            self.untold[worker] = task.model_copy(update={"id": next(ids) if rank else task.id, "place": place})

    def take(self, worker: str) -> LearnTask | SaveTask | None:
        if (task := self.untold.pop(worker, None)) is not None:
            self.unfinished.add(task.id)
        return task

    def swap(self, notes: Notes) -> dict[str, str] | None:
        """Store the given notes and return the wanted ones that have arrived, or None if the task is not current."""
        if notes.task not in self.unfinished:
            return None
        self._notes |= notes.given
        return {key: self._notes[key] for key in notes.wanted if key in self._notes}
