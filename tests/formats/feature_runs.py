"""Small runs that use each feature, killed after their fifth version, and a sweep, as a release stores them.

With a checkout of the release as the working directory, and this file copied into it:
python -m tests.formats.feature_runs FOLDER

Afterwards, remove `runs/` and whatever in the sweep names the machine: its logs, tokens, addresses and statuses.
"""

import json
import logging
import os
import sys
from pathlib import Path

import gymnasium

from muster.entry import evaluate, sweep, train
from tests.formats.sample_runs import CARTPOLE, PENDULUM, REPLAY, ROUNDS, store


def licensed_cartpole(level, password):
    assert level.name == "level.txt" and password == "sesame"
    return gymnasium.make("CartPole-v1")


PPO = dict(type="ppo", collect=dict(steps=16), learn=dict(epochs=2))
HINDSIGHT = REPLAY | dict(replay=dict(size=128, hindsight=True))
_RUNS = {
    "agents": (
        dict(factory="tests.support.agents:Signal", kwargs=dict(has_state=True)),
        PPO | dict(model=dict(hidden=[4], central_critic=True), preprocess=[dict(type="normalize")]),
    ),
    "league": (dict(factory="tests.support.games:RockPaperScissors"), PPO),
    "hindsight": (
        dict(factory="muster.configs.bitflip_her:BitFlip", kwargs=dict(bits=3), max_episode_steps=4),
        ROUNDS | dict(type="dqn", learn=HINDSIGHT),
    ),
    "demonstrations": (CARTPOLE, ROUNDS | dict(type="dqn", learn=REPLAY, demonstrations="dataset")),
    "cloning": (CARTPOLE, dict(type="bc", collect=dict(steps=16), learn=dict(batch_size=4), demonstrations="dataset")),
    "default_round": (PENDULUM, dict(type="sac", collect=dict(warmup_steps=512), learn=dict(updates_per_step=0.05))),
    "path_and_secret": (
        dict(
            factory=licensed_cartpole,
            kwargs=dict(level=Path("easy/level.txt"), password="sesame"),
            controls=dict(gravity=5.0),
            max_episode_steps=20,
        ),
        PPO,
    ),
}
CONFIGS = {
    name: dict(
        name=name,
        env=env,
        policy=dict(model=dict(hidden=[4]), eval=dict(episodes=2, every_steps=32)) | policy,
        checkpoint=dict(every_seconds=None, every_updates={"ppo": 6, "bc": 48}.get(policy["type"], 12)),
        system=dict(collectors=1, envs_per_collector=2),
    )
    for name, (env, policy) in _RUNS.items()
}
CONFIGS["league"]["league"] = dict(add_every_steps=32, opponents=["tests.support.games:rock"])
SWEEP = dict(
    name="sweep",
    env=CARTPOLE,
    policy=PPO | dict(model=dict(hidden=[4]), eval=dict(episodes=2, every_steps=32)),
    system=dict(collectors=1, envs_per_collector=2),
    stop=dict(env_steps=32),
    sweep=dict(trials=2, final_seeds=0, space={"policy.gamma": [0.9, 0.95, 0.99]}),
)


def store_all(root):
    """The runs name their dataset by a relative path, so `root` must be the working directory."""
    teacher = train(CONFIGS["league"] | dict(env=CARTPOLE, league=None, stop=dict(env_steps=32)), serial=True)
    evaluate(teacher["dir"], episodes=3, record="dataset")
    expected = {}
    for name, config in CONFIGS.items():
        status = store(config, root / name)
        returns = evaluate(root / name, episodes=2, config=config)["returns"]
        expected[name] = dict(updates=status.updates, returns=returns)
    (root / "expected.json").write_text(json.dumps(expected) + "\n")
    sweep(SWEEP, "sweep")


if __name__ == "__main__":
    logging.disable()
    (folder := Path(sys.argv[1]).resolve()).mkdir()
    sys.path.insert(0, str(Path.cwd()))
    os.chdir(folder)
    store_all(folder)
