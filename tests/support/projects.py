"""A user's folder: a config, an env beside it, and a module that the env imports only when it steps."""

import sys
from pathlib import Path

import pytest

TASK = """\
from own_sim import Sim

config = dict(
    env=dict(factory=Sim),
    policy=dict(type="ppo", collect=dict(steps=32), learn=dict(epochs=1), eval=dict(every_steps=None)),
    system=dict(collectors=1, envs_per_collector=1, heartbeat_timeout_seconds=60),
)
"""
SIM = """\
import gymnasium

class Sim(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        from own_pay import PAY

        return 0, PAY, True, False, {}
"""
FILES = {"task.py": TASK, "own_sim.py": SIM, "own_pay.py": "PAY = +1\n"}


def write_files(folder, files=FILES):
    """Returns the path of the config."""
    for name, text in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
    return Path(folder, "task.py").resolve()


def flip_pay(folder):
    write_files(folder, {"own_pay.py": "PAY = -1\n"})


def forget_modules():
    """As if this were a new process."""
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_modules()
