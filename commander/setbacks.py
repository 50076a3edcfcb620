"""Counts what goes wrong in tasks, and says when trying again is of no more use."""

from collections import defaultdict

from muster.commander.leases import Lease, WorkerState
from muster.commander.ledger import OpenBatch
from muster.core.protocol.messages import Failed, Failure

_MAX_ERRORS = 3
_MAX_EVALUATORS_LOST = 5


class Setbacks:
    """The counts of one coordinator. They are not in the ledger, so a resume tries afresh."""

    def __init__(self) -> None:
        self._errors: defaultdict[tuple[str, int], list[str]] = defaultdict(list)
        self._evaluators_lost = 0
        self._dropped_batch = -1

    def note_error(self, lease: Lease, result: Failed) -> Failure | None:
        """Count a task's error. Return the run's failure if the same task has failed too often."""
        errors = self._errors[lease.task.kind, lease.subject]
        errors.append(f"{lease.holder.name}: {result.error}")
        if len(errors) < _MAX_ERRORS:
            return None
        cause = f"{errors[0]}\nThe same {lease.task.kind} task failed {_MAX_ERRORS} times."
        return Failure(cause=cause, is_machine_fault=result.is_machine_fault)

    def forgive_learners(self, version: int) -> None:
        """Forget the team's task errors, as a learner's crash makes the other learners' tasks fail too."""
        self._errors.pop(("learn", version + 1), None)
        self._errors.pop(("save", version), None)

    def note_lost(self, worker: WorkerState) -> Failure | None:
        """Count a lost worker. Return the run's failure if evaluations keep crashing their workers."""
        if not any(lease.task.kind == "evaluation" for lease in worker.leases.values()):
            return None
        self._evaluators_lost += 1
        if self._evaluators_lost < _MAX_EVALUATORS_LOST:
            return None
        cause = f"{worker.name} died in an evaluation, as did the {_MAX_EVALUATORS_LOST - 1} before it."
        return Failure(cause=f"{cause} Its log has the cause.", is_machine_fault=True)

    def note_evaluated(self) -> None:
        self._evaluators_lost = 0

    def drop(self, batch: OpenBatch) -> bool:
        """Drop a batch whose update was not finite, and return True.

        If the batch before it was dropped too, the data are not to blame. Then return False.
        """
        if batch.number - self._dropped_batch < 2:
            return False
        batch.is_dropped, self._dropped_batch = True, batch.number
        return True
