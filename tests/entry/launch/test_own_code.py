"""What a config or a script defines, and what lies beside it, works in every process."""

import pickle
import shutil
import subprocess
import sys
import sysconfig

import gymnasium
import pytest

from muster.core.config.code import resolve
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError, MusterError
from muster.core.system.pickle_for_child import pickle_for_child
from muster.entry import train
from muster.policy.runtime.experiment import Experiment
from tests.support.runs import summary

ENV = """
import gymnasium

class Pole(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("CartPole-v1"))

def pole():
    return Pole()

gymnasium.register("OwnPole-v0", entry_point=f"{__name__}:pole")
config = dict(
    env=dict(id="OwnPole-v0", manager="process"),
    policy=dict(type="ppo", collect=dict(steps=64), eval=dict(every_steps=None)),
    stop=dict(env_steps=64),
    system=dict(collectors=1, envs_per_collector=1),
)
"""


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    gymnasium.registry.pop("OwnPole-v0", None)


def test_a_config_registers_its_own_env_among_files_named_like_standard_modules(tmp_path):
    for name in ("fractions", "queue", "random", "statistics"):
        (tmp_path / f"{name}.py").write_text("raise RuntimeError('this is not the standard library')")
    (tmp_path / "task.py").write_text(ENV)
    command = shutil.which("muster", path=sysconfig.get_path("scripts"))  # `python -m` would import those files
    subprocess.run([command, "run", "task.py", "--dir", "run"], check=True)
    assert summary(tmp_path / "run")["env_steps"] == 64


def test_a_script_registers_an_env_that_its_factory_makes(tmp_path):
    factory = 'config["env"] = dict(factory=lambda: gymnasium.make("OwnPole-v0"), manager="process")\n'
    (tmp_path / "script.py").write_text(f"{ENV}{factory}from muster.entry import train\ntrain(config, dir='run')")
    subprocess.run([sys.executable, "script.py"], check=True)
    assert summary(tmp_path / "run")["env_steps"] == 64


def test_a_config_may_name_its_own_code_by_import_path(tmp_path):
    (path := tmp_path / "task.py").write_text(ENV + 'config["env"] = dict(factory=f"{__name__}:Pole")')
    factory = ConfigSource.of(path).load().config["env"]["factory"]
    assert resolve(pickle.loads(pickle_for_child(factory)), "env.factory")().spec.id == "CartPole-v1"

    path.write_text('config = dict(env=dict(factory=f"{__name__}:Pol"), policy=dict(type="ppo"))')
    with pytest.raises(ConfigError, match=r"env\.factory.*Pol"):
        train(path, serial=True)


def test_a_neighbour_that_the_config_imports_may_have_a_standard_name(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wave", None)
    del sys.modules["wave"]
    (tmp_path / "wave.py").write_text("HEIGHT = 3")
    (path := tmp_path / "task.py").write_text("from wave import HEIGHT\nconfig = dict(seed=HEIGHT)")
    assert ConfigSource.of(path).load().config["seed"] == 3


@pytest.mark.parametrize(
    "line",
    ["import sys; sys.exit()", "raise SystemExit('no')", "import argparse; argparse.ArgumentParser().parse_args()"],
)
def test_code_that_exits_as_it_is_loaded_is_named(line, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["muster", "run", "leaves.py"])
    (path := tmp_path / "leaves.py").write_text(f"\n{line}")
    with pytest.raises(ConfigError, match=r"leaves\.py, line 2: it exits with"):
        ConfigSource.of(path).load()
    with pytest.raises(ConfigError, match=r"policy\.type: cannot import 'leaves:MINE': it exits with"):
        Experiment.parse(dict(env=dict(id="CartPole-v1"), policy=dict(type="leaves:MINE")))


def test_a_network_that_exits_fails_a_serial_run():
    model = dict(encoder=lambda *_: sys.exit(0))
    with pytest.raises(MusterError, match="SystemExit"):
        train(dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo", model=model)), serial=True)
