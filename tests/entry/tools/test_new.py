"""`muster new`."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.entry.cli import app
from muster.entry.tools.check import shortened
from muster.policy.runtime.configured import BUILT_IN
from muster.policy.runtime.experiment import Experiment


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    """Loading a config adds its folder, where the next test would find a module of its name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())


def new(*arguments):
    return CliRunner().invoke(app, ["new", *arguments], catch_exceptions=False).output


@pytest.mark.parametrize("options", [[], ["--with-env"]], ids=["gymnasium", "own"])
@pytest.mark.parametrize("algorithm", sorted(set(BUILT_IN) - {"bc", "iql"}))
def test_every_config_gets_through_the_run_that_check_makes(algorithm, options):
    new("newcomer", "--algorithm", algorithm, *options)
    source = ConfigSource.of("newcomer.py")
    experiment = Experiment.parse(source.load().config)

    summary = train(shortened(source, experiment).load().config, dir="run", serial=True)

    assert (experiment.policy.settings.type, summary["stop_reason"]) == (algorithm, "env_steps")
    assert summary["updates"] > 0
    assert experiment.policy.pacing.envs in (0, experiment.settings.system.envs_per_collector)


def test_the_template_for_several_agents_is_learned_as_written():
    new("newcomer", "--agents")
    summary = train("newcomer.py", dir="run", serial=True)
    assert (summary["stop_reason"], summary["agent_steps"]) == ("eval_return", 2 * summary["env_steps"])


def test_the_env_template_is_sound_and_is_learned_as_written():
    new("newcomer.py", "--with-env")
    check_env(runpy.run_path("newcomer.py")["MyEnv"](0.1, "rgb_array"), skip_render_check=True)
    summary = train("newcomer.py", dir="run", serial=True)
    assert summary["stop_reason"] == "eval_return"


@pytest.mark.parametrize("options", [["--algorithm", "sac"], ["--agents"]], ids=["sac", "agents"])
def test_a_project_has_a_config_that_trains_the_env_beside_it(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "my_env", None)
    del sys.modules["my_env"]
    assert "cd 'work/it'\"'\"'s mine'" in new("work/it's mine", "--project", *options)
    source, (config, _) = ConfigSource.of("work/it's mine/config.py").pin()

    summary = train(shortened(source, Experiment.parse(config)).load().config, dir="run", serial=True)

    assert (summary["name"], set(source.code.files)) == ("it's mine", {"config.py", "my_env.py"})


def test_a_project_needs_nothing_of_the_checkout():
    new("mine", "--project")
    assert "- .:/muster\n" in Path("mine/compose.yaml").read_text()
    for path in Path("mine").rglob("*.yaml"):
        assert not re.search(r"(?i)cartpole|configs|checkout|docs/|docker/Dockerfile", path.read_text()), path
    (wheel,) = Path("mine/docker").glob("*.whl")
    assert f"COPY docker/{wheel.name} " in Path("mine/Dockerfile").read_text()


def test_it_says_what_to_run_next_without_importing_torch():
    code = "import sys; sys.modules['torch'] = None; from muster.entry.cli import main; main()"
    arguments = [sys.executable, "-c", code, "new", "my tries/it's $HOME", "--with-env"]
    said = subprocess.run(arguments, check=True, capture_output=True, text=True).stdout

    file, run = Path("my tries/it's $HOME.py"), Path("runs/it's $HOME")
    assert file.is_file()
    assert [shlex.split(line) for line in said.splitlines()[1:]] == [
        ["muster", "check", str(file)],
        ["muster", "run", str(file), "--dir", str(run)],
        ["muster", "eval", str(run), "--config", str(file)],
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["newcomer"], "exists already"),
        (["random"], "would hide the Python module"),
        ([""], "does not name a file"),
        (["x" * 300], "Cannot write"),
        (["other", "--algorithm", "a3c"], "not one of ppo"),
        (["newcomer.py", "--project"], "exists already"),
        ([".", "--project"], "folder . exists already"),
        (["迷宫", "--project"], "cannot name a project"),
        (["Maze_(é)", "--project"], "cannot name a project"),
    ],
)
def test_a_refusal_leaves_the_folder_as_it_was(arguments, words, tmp_path):
    Path("newcomer.py").write_text("newcomer")
    with pytest.raises(ConfigError, match=words):
        new(*arguments)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"newcomer.py": "newcomer"}
