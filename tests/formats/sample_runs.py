"""A small run of each algorithm, killed after its fifth version, as a release stores it.

With a checkout of the release as the working directory: python PATH/TO/sample_runs.py FOLDER
"""

import functools
import json
import logging
import shutil
import sys
from pathlib import Path

import gymnasium
import numpy as np


def pendulum(gravity, scales):
    return gymnasium.make("Pendulum-v1", g=gravity * float(scales.sum()))


CARTPOLE = dict(id="CartPole-v1", max_episode_steps=20)
PENDULUM = dict(id="Pendulum-v1", max_episode_steps=20)
WITH_OBJECTS = dict(factory=functools.partial(pendulum, 5), kwargs=dict(scales=np.ones(2)), max_episode_steps=20)
ROUNDS = dict(collect=dict(steps=16, warmup_steps=16))
REPLAY = dict(batch_size=4, updates_per_step=0.25, replay=dict(size=128))
LSTM = dict(hidden=[4], recurrent=dict(size=4, sequence_length=4))

_RUNS = {
    "ppo": (CARTPOLE, dict(model=LSTM, collect=dict(steps=16), learn=dict(epochs=2, value_norm=True))),
    "impala": (PENDULUM, dict(collect=dict(steps=16), preprocess=[dict(type="normalize")])),
    "dqn": (CARTPOLE, ROUNDS | dict(model=LSTM, learn=REPLAY | dict(replay=dict(size=128, prioritized=True)))),
    "sac": (WITH_OBJECTS, ROUNDS | dict(learn=REPLAY)),
    "td3": (PENDULUM, ROUNDS | dict(learn=REPLAY)),
    "es": (PENDULUM, dict(collect=dict(population=4, max_episode_steps=4), preprocess=[dict(type="normalize")])),
}
CONFIGS = {
    name: dict(
        name=name,
        env=env,
        policy=dict(type=name, model=dict(hidden=[4]), eval=dict(episodes=1, every_steps=32)) | policy,
        checkpoint=dict(every_seconds=None, every_updates={"ppo": 6, "impala": 3, "es": 3}.get(name, 12)),
        system=dict(collectors=1, envs_per_collector=2),
    )
    for name, (env, policy) in _RUNS.items()
}


def store(config, folder):
    from tests.support.turns import Turns

    with Turns(config, folder) as turns:
        status = turns.run(until=lambda: turns.ledger.version == 5)
        assert turns.ledger.checkpoints[0].version < 5
    shutil.rmtree(folder / "tensorboard")
    for path in (folder / "coordinator.json", folder / "status.json", *folder.glob(".*")):  # they name the machine
        path.unlink()
    return status


def store_and_score(name, folder):
    from typer.testing import CliRunner

    from muster.entry.cli import app

    status = store(CONFIGS[name], folder)
    (file := folder.parent / "config.py").write_text(f"from sample_runs import CONFIGS\nconfig = CONFIGS[{name!r}]")
    scored = CliRunner().invoke(app, ["eval", str(folder), "--episodes=2", "--json", f"--config={file}"])
    file.unlink()
    return dict(updates=status.updates, returns=json.loads(scored.stdout)["returns"])


if __name__ == "__main__":
    sys.path.insert(0, "")
    logging.disable()
    sys.dont_write_bytecode = True
    root = Path(sys.argv[1])
    (root / "expected.json").write_text(
        json.dumps({name: store_and_score(name, root / name) for name in CONFIGS}) + "\n"
    )
