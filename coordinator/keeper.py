"""Keeps the run folder in step with the run, from its first file to its summary."""

import socket
import time
from contextlib import suppress

from muster.coordinator.coordinator import Coordinator
from muster.core.errors import DamagedFile
from muster.core.exchange import LATE_FILE_SECONDS
from muster.core.files import remove
from muster.core.folder import EXCHANGE, write_json
from muster.core.server import url_of
from muster.core.status import Status, Summary

_STATUS_SECONDS = 5.0


class Keeper:
    """Its work touches the disk, so it is done outside the coordinator's lock, on one thread."""

    def __init__(self, coordinator: Coordinator, listener: socket.socket | None) -> None:
        self._coordinator = coordinator
        self._folder = folder = coordinator.folder
        self._swept_at: object = None
        self._status_time = 0.0
        for stale in (folder.summary, *folder.path.glob(folder.probe("*").name)):
            remove(stale)
        folder.probe(coordinator.incarnation).touch()
        write_json(folder.config, coordinator.experiment.json)
        address = {"run": coordinator.ledger.run, "host": socket.gethostname()}
        if listener is not None:
            address |= {"url": url_of(listener), "url_from_outside": url_of(listener, from_outside=True)}
        write_json(folder.address, address)

    def tidy(self) -> Status:
        """Call a few times a second."""
        coordinator = self._coordinator
        try:
            coordinator.tick()
            self._publish_best()
            self._sweep()
            if time.monotonic() - self._status_time >= _STATUS_SECONDS:
                self._status_time = time.monotonic()
                write_json(self._folder.status, coordinator.status().model_dump())
        except OSError as error:
            coordinator.fail(error)
        return coordinator.status()

    def finish(self) -> Status:
        """Once the run has ended: write down its policies and its outcome."""
        coordinator = self._coordinator
        deadline = time.monotonic() + LATE_FILE_SECONDS
        self._swept_at = None
        self.tidy()
        try:
            while not (self._publish_best() and self._publish_final()):
                if time.monotonic() > deadline:
                    raise DamagedFile(f"A snapshot is missing from {self._folder.path / 'snapshots'}.")
                time.sleep(0.5)
        except (OSError, DamagedFile) as error:
            coordinator.fail(error)
        status = coordinator.status()
        with suppress(OSError):  # on a full disk, the cause still reaches the terminal
            remove(self._folder.probe(coordinator.incarnation))
            write_json(self._folder.status, status.model_dump())
            write_json(self._folder.summary, status.model_dump(include=set(Summary.model_fields)))
        return status

    def _publish_best(self) -> bool:
        ledger = self._coordinator.ledger
        name = ledger.snapshots.get(best.version) if (best := ledger.best_score) else None
        return name is None or self._coordinator.store.publish(name, self._folder.best)

    def _publish_final(self) -> bool:
        ledger = self._coordinator.ledger
        return ledger.version < 0 or self._coordinator.store.publish(
            ledger.snapshots[ledger.version], self._folder.final
        )

    def _sweep(self) -> None:
        """Fragments fall out of use only when a checkpoint does, so they are looked at only then."""
        coordinator = self._coordinator
        checkpoints = coordinator.ledger.checkpoints
        is_thorough, self._swept_at = checkpoints != self._swept_at, checkpoints
        listing = coordinator.store.listing(EXCHANGE if is_thorough else ["snapshots"])
        needed, live_tasks = coordinator.needed_files(with_lessons=is_thorough)
        if coordinator.is_journalling:
            coordinator.store.sweep(listing, needed, live_tasks)
