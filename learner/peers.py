"""Makes several learners the default process group of `torch.distributed`, in which the optimizer averages gradients.

They find each other through notes that the coordinator passes on, so no store listens anywhere. They wait for
each other there too, before each lesson: such a wait says whom it is for, and ends when the team breaks up. That
leaves only short waits to the collectives, which cannot be cut short, and so have a short time limit.
"""

import itertools
import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from muster.core.protocol.messages import LearnerTask, Notes
from muster.core.system.errors import ConfigError, MusterError
from muster.learner.network import address_of, interface_towards, machine_id
from muster.worker.service import Assignment, GaveUp

log = logging.getLogger(__name__)

_WAIT_SECONDS = 0.5
_COMPILE_SECONDS = 600.0

_Texts = dict[str, str]


class Peers:
    """A learner's link to the rest of its team. For a learner that works alone, it does nothing."""

    def __init__(
        self, assignment: Assignment, device: torch.device, timeout_seconds: float, compiles: bool = False
    ) -> None:
        """With `compiles`, a collective waits longer, since one learner may have compiled long before another."""
        self.device = self._configured_device = device
        self._assignment, self._timeout_seconds = assignment, timeout_seconds
        self._collective_seconds = timeout_seconds + (_COMPILE_SECONDS if compiles else 0)
        self._task = LearnerTask(id="")
        self._team: str | None = None
        self._meetings = itertools.count()
        self._store = _Store(self._swap)

    def join(self, task: LearnerTask) -> bool:
        """Join the task's team, at the start of each task. Return whether the team is a new one."""
        self._task, self._meetings = task, itertools.count()
        if (place := task.place) is None or place.group == self._team:
            return False
        self.leave()  # which frees any peer that still waits for this one's gradients
        if len(set(kinds := self._meet(self.device.type))) > 1:
            raise ConfigError(f"The learners need one kind of device, but {self._list(kinds)}. Give each --device.")
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            self._take_gpu(place.rank)
        interface = interface_towards(self._meet(address_of(self._assignment.coordinator_url)))
        with _unless_set(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface), self._store.opened():
            distributed.init_process_group(
                "nccl" if is_cuda else "gloo",
                store=self._store,
                rank=place.rank,
                world_size=len(place.members),
                timeout=timedelta(seconds=self._collective_seconds),
                device_id=self.device if is_cuda else None,  # NCCL then connects now, while the store is open
            )
        self._team = place.group
        return True

    def agree(self, lesson: str) -> None:
        """Wait for the team, and check that all will learn from the same steps, since they would drift apart if not."""
        if self._task.place is None:
            return
        lessons = self._meet(lesson)
        if len(set(lessons)) > 1:
            raise MusterError(f"The learners could not read the same files: {self._list(lessons)}.")

    def leave(self) -> None:
        if self._team is not None:
            self._team = None
            watchdog = threading.Timer(self._timeout_seconds, self._end_process)
            watchdog.start()
            try:
                distributed.destroy_process_group()
            finally:
                watchdog.cancel()

    def _end_process(self) -> None:
        """Exit the process. NCCL may wait for a dead peer for ever, uninterruptibly, while the heartbeat goes on."""
        log.error(
            "Leaving the team of learners took over %g s, as it may after one has died. This learner ends, so that "
            "a new one can take its place.",
            self._timeout_seconds,
        )
        os._exit(MusterError.exit_status)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "gloo" not in str(error).lower():  # it has no error type of its own
                raise
            raise MusterError(
                "Lost touch with another learner. If none has died, see that they can reach each other directly, or "
                f"raise system.heartbeat_timeout_seconds.\n{error}"
            ) from None

    def _take_gpu(self, rank: int) -> None:
        """Choose this learner's GPU. A scheduler may show each learner only its own, which is then number 0."""
        hosts = self._meet(machine_id())
        if self._configured_device.index is None:
            self.device = torch.device("cuda", hosts[:rank].count(hosts[rank]) % torch.cuda.device_count())
        torch.cuda.set_device(self.device)

    def _meet(self, note: str) -> list[str]:
        """Post a note, wait until every rank has posted one, and return them all."""
        place, meeting = self._task.place, next(self._meetings)
        assert place is not None
        keys = [f"{meeting}/{rank}" for rank in range(len(place.members))]
        return self._swap({keys[place.rank]: note}, dict(zip(keys, place.members, strict=True)))

    def _swap(self, given: _Texts, wanted: _Texts) -> list[str]:
        """Post the `given` notes and wait for the `wanted` ones. `wanted` maps each key to the learner that owes it."""
        signals = self._assignment.signals
        notes, activity = Notes(task=self._task.id, given=given, wanted=list(wanted)), signals.activity
        while (found := self._assignment.swap_notes(notes, _WAIT_SECONDS)) is not None:
            if not (late := [owner for key, owner in wanted.items() if key not in found]):
                signals.activity = activity
                return [found[key] for key in wanted]
            if signals.wrap_up:
                break
            signals.activity = f"waiting for {', '.join(late)}"
        raise GaveUp("the team has broken up")

    def _list(self, notes: list[str]) -> str:
        assert self._task.place is not None
        return "; ".join(f"{name} has {note}" for name, note in zip(self._task.place.members, notes, strict=True))


class _Store(distributed.Store):  # type: ignore[name-defined, misc]
    """The part of a torch store that gloo and NCCL need to connect."""

    def __init__(self, swap: Callable[[_Texts, _Texts], list[str]]) -> None:
        super().__init__()
        self._swap = swap
        self._is_open = False

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Pass on writes during the block. Later ones come from NCCL's watchdog thread, and nobody needs them."""
        self._is_open = True
        try:
            yield
        finally:
            self._is_open = False

    def set(self, key: str, value: Any) -> None:
        if self._is_open:
            self._swap({_shared(key): value.hex()}, {})

    def get(self, key: str) -> bytes:
        return bytes.fromhex(*self._swap({}, {_shared(key): "another learner's address"}))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        """Do nothing, since `get` waits."""

    def check(self, keys: list[str]) -> bool:
        return False


def _shared(key: str) -> str:
    """Return the key without torch's prefix, a count of failed attempts that differs between ranks."""
    return f"store/{key.partition('/')[2]}"


@contextmanager
def _unless_set(variables: list[str], value: str) -> Iterator[None]:
    """Set the environment variables for the block, except those that the user has set."""
    ours = [name for name in variables if name not in os.environ]
    os.environ.update(dict.fromkeys(ours, value))
    try:
        yield
    finally:
        for name in ours:
            del os.environ[name]
