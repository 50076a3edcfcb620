"""`muster runs`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from muster.core.data.folder import read_json, write_json
from muster.entry import ConfigError, start, train
from muster.entry.cli import app
from tests.support.hosting import small_config
from tests.support.runs import ROOT


def runs(*arguments):
    return CliRunner().invoke(app, ["runs", *map(str, arguments)], catch_exceptions=False).output


def rows(*arguments):
    return {Path(row["dir"]).name: row for row in json.loads(runs(*arguments, "--json"))}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    config = small_config(dict(id="CartPole-v1"), dict(eval=dict(every_steps=64, episodes=1)), env_steps=64)
    return Path(train(config, dir=tmp_path_factory.mktemp("run"), serial=True)["dir"])


def copy(trained, path, policy=None, **changes):
    config = read_json(shutil.copytree(trained, Path("runs", path)) / "config.json")
    write_json(Path("runs", path, "config.json"), config | changes | dict(policy=config["policy"] | (policy or {})))


def test_each_run_at_any_depth_has_its_outcome_and_the_settings_that_differ(trained):
    copy(trained, "a", tracking=dict(wandb=dict(name="a")))
    copy(trained, "sweep/trial-10", dict(gamma=0.5), name="other")
    copy(trained, "sweep/trial-9", seed=7)
    Path("runs/sweep/loop").symlink_to(Path("runs").resolve())
    found, summary = rows(), read_json(trained / "summary.json")
    assert [(name, row["settings"]) for name, row in found.items()] == [
        ("a", {"seed": 0, "policy.gamma": 0.99}),
        ("trial-9", {"seed": 7, "policy.gamma": 0.99}),
        ("trial-10", {"seed": 0, "policy.gamma": 0.5}),
    ]
    cells = ["runs/a", "finished", "CartPole-v1", "ppo", "64", f"{summary['final_eval_return']:g}"]
    assert runs().splitlines()[1].split()[:6] == cells and "policy.gamma=0.5 seed=0" in runs()
    with pytest.raises(ConfigError, match="not a folder"):
        runs("misspelt")


def test_the_score_of_a_policy_that_breaks_its_constraints_is_marked(trained):
    for name, meets in [("a", True), ("b", False)]:
        copy(trained, name)
        write_json(
            Path("runs", name, "summary.json"), read_json(trained / "summary.json") | {"meets_constraints": meets}
        )
    assert ["(breaks a limit)" in line for line in runs().splitlines()[1:]] == [False, True]


def test_a_live_run_is_told_from_its_copy_and_from_one_that_died(trained):
    with start(small_config(dict(id="CartPole-v1"), env_steps=None), dir="runs/live", serial=True) as run:
        next(run.metrics())
        for name in ("copied", "dead"):
            shutil.copytree("runs/live", f"runs/{name}")
        os.utime("runs/dead/status.json", (0, 0))
        states = {name: row["state"] for name, row in rows().items()}
    assert states == dict(copied="not answering", dead="not answering", live="running")
    assert rows()["live"]["state"] == "interrupted" and "(training)" in runs()


@pytest.mark.parametrize("text", ["{", "[]", '{"policy": 1, "env_steps": "many"}', None])
def test_a_damaged_run_is_listed_with_what_is_left_of_it(trained, text):
    damage = dict(config=["config"], summary=["summary"], status=["status"], all=["config", "summary", "status"])
    for name, files in damage.items():
        copy(trained, name)
        for path in (Path("runs", name, f"{file}.json") for file in files):
            path.write_text(text) if text else path.unlink()
    found = rows()
    assert {name: (row["state"], row["algorithm"], row["env_steps"]) for name, row in found.items()} == {
        "all": ("damaged", None, None),
        "config": ("finished", None, 64),
        "status": ("finished", "ppo", 64),
        "summary": ("finished", "ppo", 64),
    }
    assert str(Path("runs/all/status.json")) in runs() and str(Path("runs/config/config.json")) in runs()


def test_the_trials_of_an_earlier_release_are_listed():
    found = json.loads(runs(ROOT / "tests" / "formats" / "4d4c5d4" / "sweep", "--json"))
    assert [(row["state"], row["algorithm"], row["env_steps"]) for row in found] == [("finished", "ppo", 32)] * 2
