"""Decides whether a folder starts a run or continues one, and refuses what would spoil it."""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from muster.commander.ledger import Ledger
from muster.coordinator.records.journal import Journal
from muster.core.config.bundle import Manifest
from muster.core.config.code import Json
from muster.core.data.folder import EXCHANGE, RunFolder
from muster.core.system.errors import ConfigError, DamagedFile, MusterError
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot


class Opened(NamedTuple):
    journal: Journal
    ledger: Ledger
    changes: dict[str, str]
    """The settings and the files of code that differ from those that the run had so far."""


def open_run(folder: RunFolder, experiment: Experiment, code: Manifest, *, resume: bool) -> Opened:
    for key, names in experiment.policy.settings.sources.items():
        for name in names:
            if Path(name).expanduser().resolve() in (folder.path.resolve(), folder.experience.resolve()):
                raise ConfigError(f"{key}: {name} is this run's own folder. Use another --dir, or --resume without it.")
    folder.make()
    folder.refuse_seeds()
    ours = (folder.config, folder.metrics, folder.summary, folder.best, folder.final, folder.experience)
    found = [path.name for path in ours if path.exists()] + [name for name in EXCHANGE if _files(folder, name)]
    if found and not folder.journal.exists():
        raise ConfigError(f"{folder.path} has {', '.join(found)} but no journal to resume from. {_way_on(folder)}")
    if found and not folder.journal.stat().st_size:  # SQLite would take it for a new one, and remove its log
        raise DamagedFile(f"{folder.journal} is empty. {_way_on(folder)}")
    journal = None
    try:
        journal = Journal(folder.journal)
        stored = journal.read()
        if found and (stored is None or _is_far_behind(stored[1], folder)):
            raise DamagedFile(f"{folder.journal} has lost its record of the run that is in this folder.")
        ledger, changes = _choose_ledger(folder, stored, experiment, resume)
        if (ledger.env_steps or ledger.updates) and (former := journal.code()):
            changes |= {f"code:{name}": change for name, change in code.changes_from(former).items()}
    except MusterError as error:
        if journal is not None:
            journal.close()
        raise DamagedFile(f"{error} {_way_on(folder)}") if isinstance(error, DamagedFile) else error from None
    for name in EXCHANGE:
        (folder.path / name).mkdir(exist_ok=True)
    return Opened(journal, ledger, changes)


def _choose_ledger(
    folder: RunFolder, stored: tuple[Json, Ledger] | None, experiment: Experiment, resume: bool
) -> tuple[Ledger, dict[str, str]]:
    if stored is None:
        return Ledger(run=secrets.token_hex(6)), {}
    config, ledger = stored
    changes = experiment.changes_from(config)
    if not (ledger.env_steps or ledger.updates) and (changes or not resume):  # there is nothing to lose yet
        return Ledger(run=ledger.run, incarnations=ledger.incarnations, ended=True), {}
    if not resume:
        raise ConfigError(
            f"{folder.path} already holds a run, at {ledger.env_steps:,} env steps and {ledger.updates:,} updates. "
            "Continue it with --resume, or choose another --dir."
        )
    if blocking := experiment.blocking_changes(config, has_scores=ledger.best_score is not None):
        listing = "".join(f"\n  {key} is {change}" for key, change in blocking.items())
        sources = [*config["policy"].get("experience", []), *([str(folder.path)] if folder.experience.exists() else [])]
        raise ConfigError(
            f"The run in {folder.path} cannot be resumed with this config:{listing}\n"
            "Branch from it: use another --dir, and set policy.init_from to this folder for its weights."
            + (f" With a replay, also set policy.experience={sources}, for the steps." if sources else "")
        )
    return ledger, changes


def _is_far_behind(ledger: Ledger, folder: RunFolder) -> bool:
    """Return whether the journal is an old copy. To go on from it would remove the only checkpoints there are."""
    if not ledger.checkpoints:
        return folder.best.exists() and ledger.version < 0 and len(_files(folder, "checkpoints")) > 1
    has_own = any((folder.path / checkpoint.files[0]).exists() for checkpoint in ledger.checkpoints)
    known = {folder.path / name for checkpoint in ledger.checkpoints for name in checkpoint.files}
    return not has_own and not known.issuperset(_files(folder, "checkpoints"))


def _way_on(folder: RunFolder) -> str:
    versions: dict[Path, int] = {}
    whole = [path for path in _files(folder, "snapshots") if re.search(r"-v\d+$", path.stem)]  # not "v3-acting"
    for path in (folder.final, folder.best, *whole):
        with suppress(MusterError):
            versions[path] = Snapshot.read(path).version
    if not versions:
        return "Nothing was changed. Choose another --dir."
    newest = max(versions, key=versions.__getitem__)
    return (
        f"Nothing was changed. To go on from the newest policy, version {versions[newest]}, "
        f"choose another --dir and set policy.init_from to {newest}"
    )


def _files(folder: RunFolder, subfolder: str) -> list[Path]:
    return list((folder.path / subfolder).glob("*.safetensors"))
