"""A run goes on after a power cut or the loss of its files, or is refused with nothing touched."""

import os
import random
import shutil
import sqlite3
import sys
from contextlib import closing

import pytest

from benchmarks.power_cut import Disk
from muster.coordinator import clock
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError, DamagedFile, MusterError
from muster.core.system.files import write_whole
from muster.policy.runtime.snapshot import Snapshot
from muster.worker.exchange import Exchange
from tests.support.lessons import CHOICES, VECTOR
from tests.support.runs import metrics
from tests.support.turns import Turns

POLICIES = {
    "ppo": dict(collect=dict(steps=32), learn=dict(epochs=1)),
    "dqn": dict(collect=dict(steps=32, warmup_steps=32), learn=dict(batch_size=4, updates_per_step=0.1)),
}


def config(name="ppo", env_steps=320, every_updates=3):
    return dict(
        env=dict(id="CartPole-v1", max_episode_steps=12),
        policy=dict(type=name, model=dict(hidden=[4]), eval=dict(episodes=1, every_steps=64), **POLICIES[name]),
        stop=dict(env_steps=env_steps),
        checkpoint=dict(every_seconds=None, every_updates=every_updates),
        system=dict(collectors=2, envs_per_collector=2),
    )


def finish(folder, config):
    with Turns(config, folder, resume=True) as turns:
        status = turns.run(rounds=300)
    assert status.stop_reason == "env_steps", status.error
    rows = metrics(folder, "learn")
    assert [row["version"] for row in rows] == list(range(1, status.version + 1))
    evaluated = [row["version"] for row in metrics(folder, "eval")]
    assert evaluated == sorted(set(evaluated))
    assert Snapshot.read(folder / "final.safetensors").version == status.version
    assert Snapshot.read(folder / "best.safetensors").version in evaluated
    return status


def killed_at(folder, config, version):
    with Turns(config, folder) as turns:
        turns.run(until=lambda: turns.ledger.version == version)
    return turns.ledger


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated disk reads /proc")
@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name in POLICIES for seed in range(2)])
def test_a_run_goes_on_after_power_cuts(tmp_path, monkeypatch, name, seed):
    chance, folder = random.Random(seed), tmp_path / "run"
    disk = Disk(folder, tmp_path / "synced")
    monkeypatch.setattr(os, "fsync", disk.fsync)
    for _ in range(3):
        with Turns(config(name, 640), folder, resume=True) as turns:
            for _ in range(chance.randint(15, 40)):
                chance.choice(list(turns.workers.values())).turn(0)
                if chance.random() < 0.3:
                    turns.housekeeper.update()
        disk.cut(chance)
        if (folder / "best.safetensors").exists():
            Snapshot.read(folder / "best.safetensors")

    assert finish(folder, config(name, 640)).env_steps == 640


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated disk reads /proc")
def test_the_snapshots_that_a_synced_journal_names_outlast_a_power_cut(tmp_path, monkeypatch):
    disk = Disk(folder := tmp_path / "run", tmp_path / "synced")
    monkeypatch.setattr(os, "fsync", disk.fsync)
    with Turns(config(), folder) as turns:
        turns.run(until=lambda: turns.ledger.version >= 5)
        turns.housekeeper.update()
        needed = dict(turns.ledger.snapshots)
    disk.cut(random.Random(1))
    assert len(needed) > 1 and all(Snapshot.read(folder / name).version == version for version, name in needed.items())


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(b""), lambda path: path.unlink()])
def test_lost_snapshots_are_made_again_from_a_checkpoint(tmp_path, damage):
    folder = tmp_path / "run"
    ledger = killed_at(folder, config(), version=5)
    newest = Snapshot.read(folder / ledger.snapshots[5])
    for path in (folder / "snapshots").iterdir():
        damage(path)

    with Turns(config(), folder, resume=True) as turns:
        status = turns.run(until=lambda: not turns.ledger.is_snapshot_lost)
        again = Snapshot.read(folder / turns.ledger.snapshots[5])

    assert any("made again from a checkpoint" in notice.text for notice in status.notices)
    assert all((again.state["network"][key] == array).all() for key, array in newest.state["network"].items())
    assert finish(folder, config()).dropped_steps == 0


def test_a_damaged_snapshot_is_never_published(tmp_path):
    folder = tmp_path / "run"
    with Turns(config(), folder) as turns:
        turns.run(until=lambda: turns.ledger.best_score)
        first, published = turns.ledger.best_score.version, (folder / "best.safetensors").read_bytes()
        while turns.ledger.best_score.version == first:
            for worker in turns.workers.values():
                worker.turn(0)
        (folder / turns.ledger.snapshots[turns.ledger.best_score.version]).write_bytes(b"")
        turns.housekeeper.update()

        assert (folder / "best.safetensors").read_bytes() == published
        assert turns.run(rounds=300).stop_reason == "env_steps"


@pytest.mark.parametrize("damage", ["empty", "noise", "no tables", "missing", "an old copy"])
def test_a_journal_that_has_lost_its_run_is_refused_with_nothing_touched(tmp_path, damage):
    folder, old = tmp_path / "run", tmp_path / "old.sqlite"
    killed_at(folder, config(), version=1)
    shutil.copy(journal := folder / "journal.sqlite", old)
    finish(folder, config())
    journal.unlink()
    if damage == "no tables":
        with closing(sqlite3.connect(journal)) as database:
            database.execute("PRAGMA journal_mode = WAL")
    elif damage != "missing":
        journal.write_bytes({"empty": b"", "noise": b"noise" * 1000, "an old copy": old.read_bytes()}[damage])
    before = contents(folder)

    with pytest.raises(MusterError, match=r"newest policy, version 10, .* policy.init_from to .*final.safetensors"):
        Turns(config(env_steps=640), folder, resume=True)
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["1.9-v99-acting", "0.0-opponent-123456789012"])
def test_the_policy_to_go_on_from_is_no_collectors_part_and_no_opponent(tmp_path, name):
    (tmp_path / "snapshots").mkdir()
    spaces = Spaces.of(VECTOR, CHOICES, {})
    for file, version in [(name, 99), ("1.1-v1", 1)]:
        write_whole(tmp_path / "snapshots" / f"{file}.safetensors", Snapshot(version, 0, {}, spaces, {}).to_bytes())
    with pytest.raises(ConfigError, match=r"init_from to .*1\.1-v1\.safetensors"):
        Turns(config(), tmp_path, resume=True)


def test_the_steps_of_lost_fragments_are_counted_once_however_often_they_are_missed(tmp_path):
    folder, rarely_saved = tmp_path / "run", config(every_updates=1000)
    ledger = killed_at(folder, rarely_saved, version=3)
    for number, path in enumerate(sorted((folder / "fragments").iterdir())):
        path.write_bytes(b"") if number % 2 else path.unlink()

    with Turns(rarely_saved, folder, resume=True) as turns:
        turns.run(until=lambda: turns.ledger.dropped_steps)
    assert finish(folder, rarely_saved).dropped_steps == ledger.env_steps >= 96


def test_a_task_waits_once_for_late_files_and_not_at_all_for_those_of_an_earlier_start(tmp_path, monkeypatch):
    class Empty:
        def download(self, name):
            raise FileNotFoundError(name)

    now, reasons = [1.0], []
    monkeypatch.setattr("muster.worker.exchange.time.monotonic", lambda: now[0])
    exchange = Exchange(Empty(), tmp_path, wait=lambda reason: (reasons.append(reason), now.append(now.pop() + 10)))
    exchange.begin("2.9")
    for name, waits in (("1.5-0", 0), ("2.5-0", 7), ("2.6-0", 7)):
        with pytest.raises(DamagedFile, match=f"{name}.safetensors is missing"):
            exchange.read(f"fragments/{name}.safetensors")
        assert len(reasons) == waits


def test_rows_that_the_file_lacks_come_from_the_journal(tmp_path):
    folder = tmp_path / "run"
    with Turns(config(), folder) as turns:
        turns.run(until=lambda: turns.ledger.version == 2)
        synced = turns.folder.metrics.read_bytes()
        while turns.ledger.version < 5:
            for worker in turns.workers.values():
                worker.turn(0)
    whole = turns.folder.metrics.read_bytes()
    write_whole(turns.folder.metrics, whole[: len(synced) + 20])

    with Turns(config(), folder, resume=True):
        assert turns.folder.metrics.read_bytes() == whole


def test_a_held_lock_comes_with_the_way_past_a_dead_machines(tmp_path):
    with Turns(config(), tmp_path / "run"), pytest.raises(ConfigError, match=r"NFS version 3 .* resume the copy"):
        Turns(config(), tmp_path / "run", resume=True)


def test_the_clock_stands_still_while_the_machine_sleeps(monkeypatch):
    readings = iter([0, 1, 2, 3600, 3601])
    monkeypatch.setattr(clock.time, "monotonic", lambda: next(readings))
    running = clock.Clock(lease_seconds=10)
    times = [running.now() for _ in range(4)]
    monkeypatch.undo()
    assert times == [1, 2, 2, 3]
