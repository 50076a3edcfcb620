"""The run's durable record: the config, the ledger, and the lessons since the oldest checkpoint.

The ledger grows with the number of collectors, and so does the number of their results. So it is not stored again for
each of those: a result's receipt is stored instead, until the next ledger has it.
"""

import json
import sqlite3
from pathlib import Path

from muster.commander.batches import credit
from muster.commander.ledger import Ledger, Receipt
from muster.core.code import Json
from muster.core.errors import ConfigError, MusterError
from muster.core.messages import Lesson

FORMAT_VERSION = 2

_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS state (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS lessons (version INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE IF NOT EXISTS receipts (json TEXT NOT NULL);
PRAGMA user_version = {FORMAT_VERSION};
"""


class Journal:
    """Only the coordinator opens it, and it holds the lock until it exits.

    With that lock SQLite's write-ahead log needs no shared memory, which is what allows a network disk.
    A commit survives the death of the process. After a power cut the last few may be gone.
    """

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(path, timeout=1, check_same_thread=False)
        try:
            self._database.execute("PRAGMA locking_mode = EXCLUSIVE")
            self._database.execute("PRAGMA journal_mode = WAL")
            self._database.execute("PRAGMA synchronous = NORMAL")
            self._database.execute("PRAGMA wal_autocheckpoint = 128")  # pages, so the log stays at 0.5 MB
            (version,) = self._database.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise MusterError(f"{path} has journal format {version}. Upgrade Muster to open it.")
            self._database.executescript(_SCHEMA)
        except sqlite3.DatabaseError as error:
            self._database.close()
            if "locked" in str(error):
                raise ConfigError(f"Another coordinator is running in {path.parent}.") from None
            raise MusterError(f"Cannot open the journal {path}: {error}.") from None

    def read(self) -> tuple[Json, Ledger] | None:
        if not (state := dict(self._database.execute("SELECT name, json FROM state"))):
            return None
        ledger = Ledger.model_validate_json(state["ledger"])
        for (text,) in self._database.execute("SELECT json FROM receipts ORDER BY rowid"):
            credit(ledger, Receipt.model_validate_json(text))
        return json.loads(state["config"]), ledger

    def add(self, receipt: Receipt) -> None:
        with self._database as database:
            database.execute("INSERT INTO receipts VALUES (?)", (receipt.model_dump_json(),))

    def commit(self, ledger: Ledger, lesson: Lesson | None = None, config: Json | None = None) -> None:
        put = "INSERT OR REPLACE INTO {} VALUES (?, ?)".format
        with self._database as database:
            database.execute(put("state"), ("ledger", ledger.model_dump_json()))
            database.execute("DELETE FROM receipts")
            if config is not None:
                database.execute(put("state"), ("config", json.dumps(config)))
            if lesson is not None:
                database.execute(put("lessons"), (lesson.version, lesson.model_dump_json()))
            if ledger.checkpoints:
                database.execute("DELETE FROM lessons WHERE version <= ?", (ledger.checkpoints[-1].version,))

    def lessons(self) -> list[Lesson]:
        rows = self._database.execute("SELECT json FROM lessons ORDER BY version")
        return [Lesson.model_validate_json(text) for (text,) in rows]

    def close(self) -> None:
        self._database.close()
