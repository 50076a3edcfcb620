"""Keeps the run folder in step with the run, from its first file to its summary.

This is the only code that removes or replaces a run's policies, checkpoints and fragments, and `_settle` is its rule
for power cuts: nothing goes until what replaces it, and the commit that says so, are on disk.
"""

import socket
import sqlite3
import time
from contextlib import suppress

from muster.coordinator.coordinator import Coordinator
from muster.coordinator.records.provenance import record_start
from muster.coordinator.tracking.trackers import finish_trackers
from muster.core.data.file_names import LATE_FILE_SECONDS
from muster.core.data.folder import EXCHANGE, write_json
from muster.core.http.server import url_of
from muster.core.protocol.status import Notice, Status, Summary
from muster.core.system.errors import DamagedFile
from muster.core.system.files import remove, sync_file, sync_folder

_STATUS_SECONDS = _KEEP_SECONDS = 5.0
_FRAGMENT_SECONDS = 10.0
"""A fragment that no checkpoint has taken in after once or twice this time is synced itself."""


class Housekeeper:
    """Does the run folder's disk work, on one thread and outside the coordinator's lock."""

    def __init__(self, coordinator: Coordinator, listener: socket.socket | None) -> None:
        self._coordinator, self._store = coordinator, coordinator.store
        self._folder = folder = coordinator.folder
        self._swept_at: object = None
        self._status_time, self._fragment_time = 0.0, time.monotonic()
        self._kept_time = time.monotonic()
        self._fragment_ages: dict[str, int] = {}
        self._synced_snapshots: set[str] = set()
        self._written_notices: list[Notice] = []
        for stale in (folder.summary, *folder.path.glob(folder.probe("*").name)):
            remove(stale)
        folder.probe(coordinator.incarnation).touch()
        write_json(folder.config, coordinator.experiment.json)
        sync_file(folder.config)  # by which `--resume` finds the folder
        record_start(folder, coordinator.code, coordinator.offered_hash, coordinator.ledger.env_steps)
        address = {"run": coordinator.ledger.run, "host": socket.gethostname()}
        if listener is not None:
            address |= {"url": url_of(listener), "url_from_outside": url_of(listener, from_outside=True)}
        write_json(folder.address, address)
        for path in (folder.path, folder.path.parent):
            sync_folder(path)

    def update(self) -> Status:
        """Tick the coordinator, update the run folder and return the status. Call it a few times a second."""
        coordinator = self._coordinator
        try:
            if time.monotonic() - self._kept_time >= _KEEP_SECONDS:
                self._kept_time = time.monotonic()
                coordinator.keep_experience()
            coordinator.tick()
            self._settle()
            self._sync_old_fragments()
            status = coordinator.status()
            is_due = time.monotonic() - self._status_time >= _STATUS_SECONDS
            if is_due:
                self._status_time = time.monotonic()
                coordinator.sync_metrics()
            if is_due or status.notices != self._written_notices:  # they may tell why a coordinator crashed
                self._written_notices = status.notices
                self._write_status(status)
        except (OSError, sqlite3.Error) as error:
            coordinator.fail(error)
            return coordinator.status()
        return status

    def finish(self) -> Status:
        """Write an ended run's policies and summary, and return its last status."""
        coordinator = self._coordinator
        deadline = time.monotonic() + LATE_FILE_SECONDS
        self._swept_at = None
        try:
            coordinator.keep_experience()
            coordinator.tick()
            while not self._settle(is_final=True):
                if time.monotonic() > deadline:
                    raise DamagedFile(f"A snapshot is missing from {self._folder.path / 'snapshots'}.")
                time.sleep(0.5)
            coordinator.sync_metrics()
        except (OSError, sqlite3.Error, DamagedFile) as error:
            coordinator.fail(error)
        status = coordinator.status()
        summary = status.model_dump(include=set(Summary.model_fields))
        with suppress(OSError):  # on a full disk, the cause still reaches the terminal
            remove(self._folder.probe(coordinator.incarnation))
            self._write_status(status)
            write_json(self._folder.summary, summary)
        if coordinator.trackers:
            finish_trackers(coordinator.trackers, summary)
            status.notices = coordinator.status().notices
            with suppress(OSError):
                self._write_status(status)
        return status

    def _write_status(self, status: Status) -> None:
        write_json(self._folder.status, status.model_dump())
        if status.league is not None:
            write_json(self._folder.league, status.league.model_dump())

    def _settle(self, *, is_final: bool = False) -> bool:
        """Sync, then publish, then remove files. Return False if a snapshot to publish is not visible yet.

        Whoever writes a checkpoint has synced its contents before it is announced.
        """
        coordinator, store = self._coordinator, self._store
        checkpoints = coordinator.ledger.checkpoints  # fragments fall out of use only when a checkpoint does
        is_thorough = checkpoints != self._swept_at
        self._swept_at = checkpoints
        subfolders = EXCHANGE if is_thorough else ["snapshots"]
        listing = store.listing(subfolders)  # first, or a file that is announced meanwhile would seem unused
        needs = coordinator.needs(with_lessons=is_thorough)
        if not coordinator.is_journalling:  # the ledger may be ahead of the journal, so nothing may follow from it
            return True
        unused = [name for name in listing if not needs.includes(name)]
        policies = {self._folder.best: needs.best, self._folder.final: needs.newest if is_final else None}
        policies |= {self._folder.policy_at(env_steps): name for env_steps, name in needs.kept.values()}
        fresh = {path: name for path, name in policies.items() if name and not store.is_published(name, path)}
        unsynced = needs.snapshots - self._synced_snapshots
        if not (unused or fresh or unsynced or is_thorough):
            return True

        self._synced_snapshots = (needs.snapshots - unsynced) | store.sync(unsynced)
        for name in subfolders:
            sync_folder(self._folder.path / name)
        coordinator.sync_journal()
        try:
            is_published = all([store.publish(name, path) for path, name in fresh.items()])
        except DamagedFile as error:
            if is_final:
                raise DamagedFile(f"{error} --resume makes it again.") from None
            coordinator.repair(list(fresh.values()))
            return False
        if needs.kept and is_published:
            sync_folder(self._folder.path)  # which may have a new `policies/`
            coordinator.confirm_policies(needs.kept)
        store.remove(unused)
        return is_published

    def _sync_old_fragments(self) -> None:
        if time.monotonic() - self._fragment_time < _FRAGMENT_SECONDS:
            return
        self._fragment_time, ages = time.monotonic(), self._fragment_ages
        self._fragment_ages = {name: ages.get(name, -1) + 1 for name in self._coordinator.unsaved_fragments()}
        if old := [name for name, age in self._fragment_ages.items() if age == 1]:
            self._store.sync(old)
            sync_folder(self._folder.path / "fragments")
            self._coordinator.sync_journal()
