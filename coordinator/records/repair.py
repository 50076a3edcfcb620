"""Finds the snapshots that a run has lost, and puts back those of which it has a copy."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from muster.commander.commander import Commander
from muster.commander.evaluations import score_of
from muster.commander.ledger import Ledger, Score
from muster.commander.plan import Plan
from muster.coordinator.records.metrics import find_evaluation
from muster.core.data.file_names import file_name
from muster.core.data.folder import RunFolder
from muster.core.system.errors import DamagedFile
from muster.core.system.files import write_whole
from muster.policy.runtime.snapshot import Snapshot


def repair_snapshots(commander: Commander, folder: RunFolder, versions: Iterable[int]) -> list[str]:
    """Check and repair these versions' snapshots, and return notices for the user."""
    ledger, notices = commander.ledger, []
    for version in sorted(versions):
        if (name := ledger.snapshots.get(version)) is None or _version_of(folder.path / name) == version:
            continue
        problem = f"{name} is missing or damaged."
        if copy := next((path for path in (folder.best, folder.final) if _version_of(path) == version), None):
            write_whole(folder.path / name, copy.read_bytes(), durable=True)
            notices.append(f"{problem} It is put back from {copy.name}.")
            continue
        if ledger.best_score is not None and ledger.best_score.version == version:
            commander.replace_best(_published_best(folder, ledger, commander.plan))
            problem += " It had the best score, which is forgotten."
        remedy = "It is made again from a checkpoint." if version == ledger.version else "The run goes on without it."
        commander.lose_snapshot(version)
        notices.append(f"{problem} {remedy}")
    return notices


def _published_best(folder: RunFolder, ledger: Ledger, plan: Plan) -> tuple[Score, str] | None:
    """Restore `best.safetensors` as a snapshot, and return its score and file name, or None."""
    version = _version_of(folder.best)
    if version is None or version > ledger.version or (row := find_evaluation(folder.metrics, version)) is None:
        return None
    name = file_name("snapshots", "0.0", f"v{version}")
    write_whole(folder.path / name, folder.best.read_bytes(), durable=True)
    return None if (score := score_of(row, ledger, plan)) is None else (score, name)


def _version_of(path: Path) -> int | None:
    """Return a snapshot's version, or None if the file is missing or damaged. Raise if its folder is gone."""
    if path not in path.parent.iterdir():
        return None
    with suppress(DamagedFile):
        return Snapshot.from_bytes(path.read_bytes(), path).version
    return None
