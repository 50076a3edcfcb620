import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from muster.core.system.errors import ConfigError
from muster.entry.cli import app
from tests.support.runs import ROOT, summary

CONFIG = """config = dict(
    env=dict(id="CartPole-v1"),
    policy=dict(type="ppo", collect=dict(steps=128), learn=dict(epochs=1), eval=dict(episodes=1)),
    stop=dict(env_steps=256),
)"""


def run(*arguments):
    Path("small.py").write_text(CONFIG)
    return CliRunner().invoke(app, ["run", "small.py", "--serial", *arguments], catch_exceptions=False)


def test_each_seed_gets_a_run_and_resuming_does_only_those_that_are_missing():
    output = run("--seeds", "3, 1").output

    (parent,) = Path("runs").iterdir()
    assert [json.loads((parent / f"seed-{n}" / "config.json").read_text())["seed"] for n in (3, 1)] == [3, 1]
    assert (
        f"muster plot {parent}" in output and "Collector time:" in output and "bottleneck" in summary(parent / "seed-1")
    )

    kept = (parent / "seed-3" / "metrics.jsonl").read_bytes()
    shutil.rmtree(parent / "seed-1")
    assert run("--seeds", "3,1", "--resume").exit_code == 0

    assert list(Path("runs").iterdir()) == [parent]
    assert summary(parent / "seed-1")["env_steps"] == 256
    assert (parent / "seed-3" / "metrics.jsonl").read_bytes() == kept


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run cartpole_ppo --serial --dir series --resume", "several seeds. Name one, such as .*seed-3"),
        ("run cartpole_ppo --serial --dir series --seeds 5,3", "seed-3 already holds a run"),
        ("eval series", "several seeds"),
        ("status series", "several seeds"),
        ("eval series/seed-3", "no policy until it is evaluated or ends"),
    ],
)
def test_a_mistake_with_a_folder_of_seeds_is_named_and_changes_nothing(command, message):
    unfinished = shutil.ignore_patterns("best.*", "final.*")
    shutil.copytree(ROOT / "tests/formats/cf084a0/dqn", "series/seed-3", ignore=unfinished)
    with pytest.raises(ConfigError, match=message):
        CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert [path.name for path in Path("series").iterdir()] == ["seed-3"]


@pytest.mark.parametrize("arguments", [["--seeds", ""], ["--seeds", "0,-1"], ["--seeds", "0", "--seed", "1"]])
def test_bad_seeds_are_refused_before_a_folder_is_made(arguments):
    with pytest.raises(ConfigError, match="--seeds"):
        run(*arguments)
    assert not Path("runs").exists()
