"""Who holds which task, and until when."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from muster.core.protocol.messages import EpisodesTask, Role, Seat, Task

COLLECTING = ("steps", "episodes")


@dataclass
class WorkerState:
    """A worker that is ready for tasks."""

    name: str
    role: Role
    seat: Seat | None
    steps_per_second: float | None = None
    measured_seconds: float = 0
    """The seconds of work over which `steps_per_second` is averaged."""
    version: int | None = None
    """The version of the last collecting task that this worker was given."""
    leases: dict[str, "Lease"] = field(default_factory=dict)
    allowed_steps: int = 0
    """The steps that its tasks may take, less those that it has said it took."""

    @property
    def reserved_steps(self) -> int:
        """The most steps that this worker may still take, beyond those that are counted."""
        return max(0, min(self.allowed_steps, sum(lease.most_steps for lease in self.leases.values())))

    @property
    def rank(self) -> int | None:
        """The rank of a training collector, or None for any other worker."""
        return self.seat.rank if self.seat else None

    @property
    def envs(self) -> int:
        return self.seat.envs if self.seat else 0


@dataclass
class Lease:
    task: Task
    holder: WorkerState
    subject: int
    """The batch that a collecting task belongs to, or the version that any other task is about."""
    deadline: float
    left: int = 0
    """The steps or episodes that a collecting task has yet to report."""
    next_part: int = 0

    @property
    def most_steps(self) -> int:
        return (self.task.max_steps or 0) if isinstance(self.task, EpisodesTask) else self.left


class Leases:
    def __init__(self) -> None:
        self._by_task: dict[str, Lease] = {}
        self._by_kind: defaultdict[str, dict[str, Lease]] = defaultdict(dict)
        self._owed: Counter[int] = Counter()

    def __iter__(self) -> Iterator[Lease]:
        return iter(list(self._by_task.values()))

    def get(self, task: str) -> Lease | None:
        return self._by_task.get(task)

    def of_kind(self, *kinds: str) -> list[Lease]:
        return [lease for kind in kinds for lease in self._by_kind[kind].values()]

    def owed(self, batch: int) -> int:
        """Return how much of the batch is handed out and not yet reported."""
        return self._owed[batch]

    def reserved_steps(self) -> int:
        holders = {id(lease.holder): lease.holder for lease in self._by_task.values()}
        return sum(holder.reserved_steps for holder in holders.values())

    def pay(self, lease: Lease, amount: int) -> None:
        lease.left -= amount
        self._owed -= Counter({lease.subject: amount})  # which forgets a batch that is owed nothing

    def grant(self, lease: Lease) -> None:
        task = lease.task
        lease.holder.allowed_steps = lease.holder.reserved_steps + lease.most_steps
        self._by_task[task.id] = self._by_kind[task.kind][task.id] = lease.holder.leases[task.id] = lease
        self._owed += Counter({lease.subject: lease.left})

    def end(self, lease: Lease) -> None:
        task = lease.task
        self.pay(lease, lease.left)
        del self._by_task[task.id], self._by_kind[task.kind][task.id], lease.holder.leases[task.id]

    def end_others(self, state: WorkerState, kept: Collection[str]) -> None:
        for task in state.leases.keys() - set(kept):
            self.end(state.leases[task])
