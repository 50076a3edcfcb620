"""A damaged file in a run folder is made again or named, and stops no other run."""

import os
import shutil
from pathlib import Path

import pytest

from muster.core.http.token import read_token
from muster.core.system.errors import ConfigError, DamagedFile, MusterError
from muster.entry import train
from muster.entry.launch.remote import find_status
from muster.entry.tools.comparison import compare
from tests.support.envs import Counter
from tests.support.policies import VERSION

DAMAGE = [b"", b"\0" * 64, b'{"name": "cou', b"[]", b"\xff\xfe\xfd"]


def counting(env_steps, name="counting"):
    return dict(
        name=name,
        env=dict(factory=Counter, kwargs=dict(lengths=(4,), actions=10**6)),
        policy=dict(type=VERSION, eval=dict(every_steps=None)),
        stop=dict(env_steps=env_steps),
        system=dict(collectors=1, envs_per_collector=2),
    )


@pytest.fixture
def run():
    train(counting(32), dir="runs/mine", serial=True)
    return Path("runs/mine")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_resume_finds_its_run_among_damaged_ones_and_writes_its_files_again(run, damage, capsys):
    for name in ("config.json", "summary.json", "status.json", "coordinator.json"):
        (run / name).write_bytes(damage)
    other = shutil.copytree(run, Path("runs/other"))
    (other / "journal.sqlite").write_bytes(damage)

    assert train(counting(64), resume=True, serial=True)["env_steps"] == 64

    assert sorted(Path("runs").iterdir()) == [run, other]
    assert find_status(str(run))[0].env_steps == 64
    assert f"Passing over {other}" in capsys.readouterr().err
    assert f"Left out {other}, which cannot be read" in compare([Path("runs")], None, "env_steps").remarks[0]


def test_a_finished_run_with_a_damaged_summary_is_not_continued(run):
    (run / "summary.json").write_bytes(b"")
    train(counting(16), resume=True, serial=True)
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.parametrize("name", ["status.json", "coordinator.json"])
def test_status_names_a_damaged_file(run, name):
    (run / "summary.json").unlink()
    for damage in (*DAMAGE, b"{}"):
        (run / name).write_bytes(damage)
        with pytest.raises(DamagedFile, match=rf"{name} is damaged: .* --resume writes it again"):
            find_status(str(run))


def test_an_empty_token_is_named(run):
    (run / "token").write_bytes(b"")
    with pytest.raises(MusterError, match="token is empty"):
        read_token(run)


@pytest.mark.parametrize("name", ["", "journal.sqlite", "metrics.jsonl", "snapshots"])
def test_a_resume_names_what_is_read_only(run, name, monkeypatch):
    locked = (run / name).resolve()  # permissions do not bind root
    monkeypatch.setattr(os, "access", lambda path, mode: path.exists() and not (path == locked and mode & os.W_OK))
    with pytest.raises(ConfigError, match=f"{locked.name}: it is read-only"):
        train(counting(64), dir=run, resume=True, serial=True)
