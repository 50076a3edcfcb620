"""A run says what made it, and keeps to the code that it began with."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from muster.core.system.versions import muster_version
from muster.entry import start, train
from muster.entry.cli import app
from muster.policy.runtime.snapshot import Snapshot
from tests.support.projects import FILES, TASK, flip_pay, own_imports, write_files  # noqa: F401
from tests.support.runs import metrics, wait_for_status


def with_budget(env_steps):
    return {"task.py": TASK + f"config['stop'] = dict(env_steps={env_steps})\n"}


def starts():
    return json.loads(Path("run/provenance.json").read_text())["starts"]


def git(*arguments):
    return subprocess.check_output(["git", "-c", "user.name=me", "-c", "user.email=me@here", *arguments], text=True)


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_each_start_is_recorded_and_a_resume_lists_edited_code(monkeypatch):
    path = write_files(".", FILES | with_budget(32) | {"own_pay.py": "import psutil\nPAY = 1"})
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "First"]):
        git(*command)
    monkeypatch.setattr(sys, "argv", ["train.py", "--password", "hunter2"])
    monkeypatch.setenv("PRIVATE", "a-private-value")
    train(path, dir="run", serial=True)
    made_by = Snapshot.read(Path("run")).provenance

    write_files(".", with_budget(64))
    flip_pay(".")
    result = train(path, dir="run", serial=True, resume=True)

    first, second = starts()
    commit = git("rev-parse", "HEAD").strip()
    assert [first["git"], second["git"]] == [dict(commit=commit, dirty=False), dict(commit=commit, dirty=True)]
    assert (first["command"], second["env_steps"]) == (["train.py", "--password", "***"], 32)
    assert "a-private-value" not in str(starts())
    assert made_by["code"] == first["code"]["sha256"] != second["code"]["sha256"]
    assert Snapshot.read(Path("run")).provenance["code"] == second["code"]["sha256"]
    assert made_by["packages"] == {name: first["packages"][name] for name in ("gymnasium", "numpy", "psutil", "torch")}
    assert CliRunner().invoke(app, ["--version"]).output == f"muster {made_by['muster']}\n"
    assert first["muster"] == muster_version()
    assert {change.key for change in result.changes} == {"stop.env_steps", "code:task.py", "code:own_pay.py"}
    assert [row["episode_return"] for row in metrics(Path("run"), "learn")] == [1, -1]


def test_a_damaged_record_stops_no_resume():
    train(path := write_files(".", FILES | with_budget(32)), dir="run", serial=True)
    Path("run/provenance.json").write_text("{")
    assert not train(path, dir="run", serial=True, resume=True).changes
    assert len(starts()) == 1


def test_restarted_roles_and_env_processes_run_the_code_that_the_run_began_with():
    path = write_files(".", FILES | {"task.py": TASK.replace("factory=Sim", "factory=Sim, manager='process'")})
    with start(path, dir="run", quiet=True) as run:
        before = wait_for_status(run.dir, lambda status: status.version > 0)
        flip_pay(".")
        path.write_text("not yet valid Python")
        for pid in (before.pid, *(worker.pid for worker in before.workers)):
            psutil.Process(pid).kill()
        back = wait_for_status(run.dir, lambda status: status.pid != before.pid)
        wait_for_status(run.dir, lambda status: status.version > back.version + 3)
    assert {row["episode_return"] for row in metrics(run.dir, "learn")} == {1}
    assert not run.result().changes
    assert len(starts()) == 2 and starts()[0]["code"] == starts()[1]["code"]
