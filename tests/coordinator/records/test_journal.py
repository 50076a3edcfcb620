"""The journal gives back all that was accepted, though it stores the ledger only now and then."""

import shutil
from contextlib import closing

import pytest

from muster.coordinator.records.journal import Journal
from tests.support.runs import ROOT
from tests.support.turns import Turns

POLICIES = {"ppo": dict(collect=dict(steps=48)), "es": dict(collect=dict(population=12, max_episode_steps=8))}


def stored_ledger(path):
    with closing(Journal(path)) as journal:
        return journal.read()[1]


@pytest.mark.parametrize("name", POLICIES)
def test_results_since_the_last_stored_ledger_are_read_back_once(tmp_path, name):
    config = dict(
        env=dict(id="CartPole-v1"),
        policy=dict(type=name, eval=dict(every_steps=None), **POLICIES[name]),
        system=dict(collectors=3, envs_per_collector=2),
    )
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.env_steps)  # which ends by storing the ledger
        stored_steps = turns.ledger.env_steps
        for _ in range(3):
            turns.workers["collector-2"].turn(0)
    ledger = stored_ledger(turns.folder.journal)

    assert ledger.env_steps == turns.ledger.env_steps > stored_steps
    assert (ledger.episodes, ledger.batches) == (turns.ledger.episodes, turns.ledger.batches)


def test_a_stored_journal_with_receipts_opens(tmp_path):
    ledger = stored_ledger(shutil.copy(ROOT / "tests" / "formats" / "2" / "journal.sqlite", tmp_path))
    assert (ledger.env_steps, [batch.missing for batch in ledger.batches]) == (64, [16, 16])
