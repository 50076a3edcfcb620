"""Decides whether a folder starts a run or continues one, and refuses what would spoil it."""

import secrets

from muster.commander.ledger import Ledger
from muster.coordinator.journal import Journal
from muster.core.code import Json
from muster.core.errors import ConfigError
from muster.core.folder import EXCHANGE, RunFolder
from muster.policy.experiment import Experiment


def open_run(folder: RunFolder, experiment: Experiment, *, resume: bool) -> tuple[Journal, Ledger]:
    folder.refuse_seeds()
    ours = (
        folder.config,
        folder.metrics,
        folder.summary,
        folder.best,
        folder.final,
        *(folder.path / n for n in EXCHANGE),
    )
    if not folder.journal.exists() and (found := [path.name for path in ours if path.exists()]):
        raise ConfigError(f"{folder.path} has {', '.join(found)} but no journal to resume from. Choose another --dir.")
    try:
        folder.path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"Cannot make the run folder {folder.path}: {error.strerror}.") from None
    journal = Journal(folder.journal)
    try:
        ledger = _choose_ledger(folder, journal.read(), experiment, resume)
    except ConfigError:
        journal.close()
        raise
    for name in EXCHANGE:
        (folder.path / name).mkdir(exist_ok=True)
    return journal, ledger


def _choose_ledger(
    folder: RunFolder, stored: tuple[Json, Ledger] | None, experiment: Experiment, resume: bool
) -> Ledger:
    if stored is None:
        return Ledger(run=secrets.token_hex(6))
    stored_config, ledger = stored
    if not ledger.env_steps and (not resume or experiment.changes_from(stored_config)):  # there is nothing to lose yet
        return Ledger(run=ledger.run, incarnations=ledger.incarnations, ended=True)
    if not resume:
        raise ConfigError(
            f"{folder.path} already holds a run, at {ledger.env_steps:,} env steps. "
            "Continue it with --resume, or choose another --dir."
        )
    if changes := experiment.blocking_changes(stored_config):
        listing = "".join(f"\n  {key} is {change}" for key, change in changes.items())
        raise ConfigError(
            f"The run in {folder.path} cannot be resumed with this config:{listing}\n"
            "To start a new run from its weights, use another --dir and set policy.init_from."
        )
    return ledger
