"""The run's durable record: the config, the ledger, the latest notices, and the lessons since the oldest checkpoint.

The ledger grows with the number of collectors, and so does the number of their results. So it is not stored again for
each of those: a result's receipt is stored instead, until the next ledger has it. Metric rows are stored until
`metrics.jsonl` is known to have them on disk.
"""

import json
import sqlite3
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from muster.commander.batches import with_receipts
from muster.commander.ledger import Ledger, Receipt
from muster.core.config.bundle import Manifest
from muster.core.config.code import Json
from muster.core.data.versions import Tree, Versioned
from muster.core.protocol.messages import Lesson
from muster.core.protocol.status import Notice
from muster.core.system.errors import ConfigError, DamagedFile
from muster.core.system.files import sync_file


def _with_due_steps(tables: Tree) -> Tree:
    """Upgrade format 2, which did not store the env steps of the versions that await evaluation."""
    ledger = tables["ledger"]
    known = {lesson["version"]: lesson["env_steps"] for lesson in tables["lessons"]}
    ledger["due_steps"] = {due: known.get(due, ledger["evaluated_steps"]) for due in ledger["evaluations_due"]}
    return tables | {"rows": []}


def _with_simulator_steps(tables: Tree) -> Tree:
    """Upgrade format 3, which did not count the calls of envs. The accepted steps are all that it knows of."""
    accepted = sum(receipt["result"]["steps"] for receipt in tables["receipts"])
    tables["ledger"]["simulator_steps"] = tables["ledger"]["env_steps"] + accepted
    return tables


FORMAT = Versioned("journal", 4, upgrades={2: _with_due_steps, 3: _with_simulator_steps})

_TABLES = {
    "state": "name TEXT PRIMARY KEY, json TEXT NOT NULL",
    "lessons": "version INTEGER PRIMARY KEY, json TEXT NOT NULL",
    "receipts": "json TEXT NOT NULL",
    "rows": "number INTEGER PRIMARY KEY AUTOINCREMENT, json TEXT NOT NULL",
}


class Journal:
    """The run's SQLite file. The coordinator holds its lock until it exits, and writes nothing before `begin`.

    With that lock SQLite's write-ahead log needs no shared memory, which is what allows a network disk.
    A commit survives the death of the process, and after `sync` a power cut too.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.last_row = 0
        """The number of the last metric row that was committed."""
        self.needed_after: Callable[[], int | None] = lambda: None
        """Returns the version after which lessons must be kept even if a checkpoint covers them, or None."""
        try:
            self._database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        except sqlite3.Error as error:
            raise self._explain(error) from None
        try:
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._database.execute("PRAGMA fullfsync = ON")  # which only macOS needs
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.execute("PRAGMA wal_autocheckpoint = 128")  # pages, so the log stays at 0.5 MB
            self._database.executescript("BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.Error as error:
            self._database.close()
            raise self._explain(error) from None

    def read(self) -> tuple[Json, Ledger] | None:
        """Return the stored config and ledger, or None if no run has begun."""
        try:
            present = {name for (name,) in self._database.execute("SELECT name FROM sqlite_master")}
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version:
                FORMAT.check(version, self._path)
            if "state" not in present or not self._texts("state"):
                return None
            tables = {name: json.loads(text) for name, text in self._database.execute("SELECT name, json FROM state")}
            for name in ("lessons", "receipts"):
                tables[name] = [json.loads(text) for text in self._texts(name)]
            tables = FORMAT.upgrade(tables, version, self._path)
            receipts = map(Receipt.model_validate, tables["receipts"])
            return tables["config"], with_receipts(Ledger.model_validate(tables["ledger"]), receipts)
        except (sqlite3.Error, ValueError, LookupError) as error:
            raise self._explain(error) from None

    def code(self) -> Manifest | None:
        """Return the hashes of the code that a run has had so far, or None if it is older than those."""
        try:
            row = self._database.execute("SELECT json FROM state WHERE name = 'code'").fetchone()
            return Manifest.model_validate_json(row[0]) if row else None
        except (sqlite3.Error, ValueError) as error:
            raise self._explain(error) from None

    def notices(self) -> list[Notice]:
        row = self._database.execute("SELECT json FROM state WHERE name = 'notices'").fetchone()
        return [Notice.model_validate(notice) for notice in json.loads(row[0])] if row else []

    def put_notices(self, notices: Iterable[Notice]) -> None:
        """Commit the latest notices. They are apart from the ledger, as they can be long and seldom change."""
        text = json.dumps([notice.model_dump() for notice in notices])
        with self._database as database:
            database.execute("REPLACE INTO state VALUES ('notices', ?)", (text,))

    def begin(self, ledger: Ledger, config: Json, code: Manifest | None = None) -> None:
        """Make a coordinator's first commit, which also brings an older journal to today's format."""
        with self._database as database:
            database.execute("BEGIN")
            for name, columns in _TABLES.items():
                database.execute(f"CREATE TABLE IF NOT EXISTS {name} ({columns})")
            database.execute(f"PRAGMA user_version = {FORMAT.version}")
            database.execute("INSERT OR REPLACE INTO state VALUES ('config', ?)", (json.dumps(config),))
            if code is not None:
                database.execute("INSERT OR REPLACE INTO state VALUES ('code', ?)", (code.model_dump_json(),))
            self._put(ledger)
        (self.last_row,) = self._database.execute("SELECT coalesce(max(number), 0) FROM rows").fetchone()
        self.sync()

    def add(self, receipt: Receipt) -> None:
        """Commit one accepted result, without storing the whole ledger again."""
        with self._database as database:
            database.execute("INSERT INTO receipts VALUES (?)", (receipt.model_dump_json(),))

    def commit(self, ledger: Ledger, lesson: Lesson | None = None, row: str | None = None) -> None:
        with self._database as database:
            if lesson is not None:
                database.execute("REPLACE INTO lessons VALUES (?, ?)", (lesson.version, lesson.model_dump_json()))
            if row is not None:
                self.last_row = database.execute("INSERT INTO rows (json) VALUES (?)", (row,)).lastrowid or 0
            self._put(ledger)

    def sync(self) -> None:
        """Wait until the commits so far are on disk. It may be called while another thread commits."""
        with suppress(FileNotFoundError):  # SQLite syncs the main file itself, before it reuses or removes this one
            sync_file(self._path.with_name(f"{self._path.name}-wal"))

    def lessons(self, after: int = -1) -> list[Lesson]:
        rows = self._database.execute("SELECT json FROM lessons WHERE version > ? ORDER BY version", (after,))
        return [Lesson.model_validate_json(text) for (text,) in rows]

    def rows(self) -> list[str]:
        return self._texts("rows")

    def forget_rows(self, last: int) -> None:
        with self._database as database:
            database.execute("DELETE FROM rows WHERE number <= ?", (last,))

    def close(self) -> None:
        self._database.close()

    def _put(self, ledger: Ledger) -> None:
        self._database.execute("REPLACE INTO state VALUES ('ledger', ?)", (ledger.model_dump_json(),))
        self._database.execute("DELETE FROM receipts")
        if ledger.checkpoints:
            versions = (ledger.checkpoints[-1].version, self.needed_after())
            last = min(version for version in versions if version is not None)
            self._database.execute("DELETE FROM lessons WHERE version <= ?", (last,))

    def _texts(self, table: str) -> list[str]:
        return [text for (text,) in self._database.execute(f"SELECT json FROM {table} ORDER BY rowid")]

    def _explain(self, error: Exception) -> Exception:
        if "locked" in str(error):
            return ConfigError(
                f"Another coordinator is running in {self._path.parent}: it holds the lock on {self._path.name}. "
                "If its machine has died, NFS version 3 keeps that lock until the machine is back. "
                "Then copy the whole folder, and resume the copy."
            )
        if any(words in str(error) for words in ("readonly", "unable to open", "disk is full", "I/O error")):
            return ConfigError(f"Cannot write to {self._path}: {error}. Is its folder read-only, or the disk full?")
        return DamagedFile(f"{self._path} is damaged: {str(error).splitlines()[0]}.")
