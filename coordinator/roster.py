"""Tracks the workers that have joined, and assigns each collector a seat."""

import itertools
import secrets
from dataclasses import dataclass, field

from muster.commander.commander import Commander
from muster.coordinator.speedometer import Speedometer
from muster.core.config.settings import MAX_COLLECTORS
from muster.core.protocol.messages import Forgotten, Join, Role, Seat
from muster.core.system.errors import ConfigError

_SILENT_SECONDS = 4.0
"""A worker in good health is heard from at least every 3 seconds."""


class Refused(ConfigError):
    """This worker does not belong in this run."""


@dataclass
class Member:
    id: str
    join: Join
    seat: Seat | None
    last_seen: float
    transport: str | None = None
    """How the worker exchanges files. None until it is ready."""
    activity: str = "starting"
    serial: int = 0
    """The serial number of the worker's latest poll."""
    speed: Speedometer = field(default_factory=Speedometer)

    @property
    def label(self) -> str:
        return f"{self.join.name} on {self.join.host}"


@dataclass(frozen=True)
class Absence:
    member: Member
    is_lost: bool
    """True if the worker went silent or crashed, and False if it said that it was leaving."""


class Roster:
    def __init__(self, commander: Commander, eval_envs: int) -> None:
        self.members: dict[str, Member] = {}
        self.absent: dict[str, Absence] = {}
        """By name, the workers that have gone and not been replaced. The latest is last."""
        self._commander, self._eval_envs = commander, eval_envs
        self._ledger, self._system = commander.ledger, commander.plan.settings.system

    def checked(self, join: Join) -> Join:
        """Return the request as granted, or raise `Refused`. In a run that collects nothing, collectors evaluate."""
        if join.run not in (None, self._ledger.run):
            raise Refused(
                f"it, or the folder given as --dir, belongs to run {join.run}, and this is run {self._ledger.run}."
            )
        if len(self.members) >= MAX_COLLECTORS + 16:
            raise Refused(f"the run has {len(self.members)} workers, which is the limit.")
        plan = self._commander.plan
        if join.role == "learner" or not plan.pacing.updates:
            return join
        if not self._eval_envs:
            raise Refused("this run learns from stored steps and has no evaluations, so it needs no collector.")
        return join.model_copy(update={"eval_only": not plan.settings.env.is_external})

    def named(self, name: str) -> Member | None:
        return next((member for member in self.members.values() if member.join.name == name), None)

    def admit(self, join: Join, now: float) -> Member:
        member = Member(secrets.token_hex(8), join, self._seat(join) if join.role == "collector" else None, now)
        self.members[member.id] = member
        return member

    def remove(self, member: Member, *, is_lost: bool) -> None:
        del self.members[member.id]
        if is_lost and not self._ledger.ended:
            self._commander.count_restart(member.join.name)
        self.absent[member.join.name] = Absence(member, is_lost)

    def greet(self, member: Member) -> str | None:
        """Match a new worker with the absent one that it replaces, and return a notice about that, or None."""
        join = member.join
        if (absence := self.absent.pop(join.name, None)) is not None:
            if absence.member.join.pid == join.pid:
                return f"{member.label} is back." if absence.is_lost else None
            if not absence.is_lost:
                self._commander.count_restart(join.name)
            return f"{member.label} was restarted, and is back."
        if (absence := self.latest_absence(join.role, join.eval_only)) is not None:
            del self.absent[absence.member.join.name]
            return f"{member.label} has joined, in place of {absence.member.label}."
        return None

    def latest_absence(self, role: Role, eval_only: bool = False) -> Absence | None:
        """Return the latest absence of a worker of this kind that had been ready for tasks."""
        alike = (a for a in reversed(self.absent.values()) if a.member.transport and a.member.join.role == role)
        return next((absence for absence in alike if absence.member.join.eval_only == eval_only), None)

    def is_silent(self, member: Member, now: float) -> bool:
        """Return whether the worker's heartbeats are overdue. A serial run's workers send none."""
        return now - member.last_seen >= _SILENT_SECONDS and not self._commander.plan.is_serial

    def activity(self, member: Member, now: float) -> str:
        return f"silent for {now - member.last_seen:.0f} s" if self.is_silent(member, now) else member.activity

    def seen(self, worker: str, now: float) -> Member:
        if worker not in self.members:
            raise Forgotten("This worker is not known here. Join again.")
        self.members[worker].last_seen = now
        return self.members[worker]

    def _seat(self, join: Join) -> Seat:
        """Return the collector's previous seat if it is free, or else the lowest free rank and block of slots."""
        taken = sorted((m.seat for m in self.members.values() if m.seat), key=lambda seat: seat.first_slot)
        ranks = {seat.rank for seat in taken} - {None}
        envs = 0 if join.eval_only else join.envs or self._system.envs_per_collector
        eval_envs = (join.eval_only and join.envs) or self._eval_envs
        rank = None if join.eval_only else next(rank for rank in itertools.count() if rank not in ranks)
        if self._system.deterministic and rank is not None:
            layout = self._system.collectors, self._system.envs_per_collector
            if rank >= layout[0] or envs != layout[1]:
                raise Refused(f"this run is deterministic, with exactly {layout[0]} collectors of {layout[1]} envs.")

        if (old := join.seat) and (old.envs, old.eval_envs) == (envs, eval_envs) and old.rank not in ranks:
            mine = old.slots
            if not any(mine.start < seat.slots.stop and seat.slots.start < mine.stop for seat in taken):
                return old

        first = 0
        for seat in taken:
            if first + envs + eval_envs <= seat.first_slot:
                break
            first = seat.slots.stop
        life = 0 if rank is None else self._commander.next_life(rank)
        return Seat(rank=rank, life=life, first_slot=first, envs=envs, eval_envs=eval_envs)
