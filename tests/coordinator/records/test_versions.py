"""Which version collects, which is evaluated, and which ends up as the best file."""

import gymnasium
import numpy as np
import pytest

from muster.entry import train
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Bandit, Counter
from tests.support.policies import VERSION
from tests.support.runs import metrics
from tests.support.turns import Turns


def test_with_a_slow_collector_each_step_records_the_version_that_acted(tmp_path):
    config = dict(
        env=dict(factory=Counter, kwargs=dict(actions=100, step_seconds=(0, 0.02))),
        policy=dict(type="tests.support.policies:VERSION", max_lag=2, eval=dict(every_steps=None)),
        stop=dict(env_steps=640),
        system=dict(collectors=2, envs_per_collector=1),
    )
    train(config, dir=tmp_path / "run")

    rows = metrics(tmp_path / "run", "learn")
    assert [row["mismatches"] for row in rows] == [0] * 40
    assert [row["worst_lag"] for row in rows] == [row["lag"] for row in rows] == [0, 1, *[2] * 38]


def test_the_best_file_is_the_version_that_a_slow_evaluation_played(tmp_path):
    config = dict(
        env=dict(factory=lambda: Bandit(gymnasium.spaces.Discrete(100), pay=lambda action: -action)),
        policy=dict(type=VERSION, eval=dict(episodes=1, every_steps=32)),
        stop=dict(env_steps=480),
    )
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.workers["evaluator"].holding)
        (evaluated,) = turns.ledger.evaluations_due
        turns.run(until=lambda: turns.ledger.version == evaluated + 20, without=["evaluator"])
        assert turns.ledger.evaluations_due == [evaluated, evaluated + 20]  # one runs and one waits
        assert len(list((tmp_path / "run" / "snapshots").iterdir())) == 3
        status = turns.run()

    best, final = (Snapshot.read(path) for path in (turns.folder.best, turns.folder.final))
    assert best.version == best.state["version"]["value"] == evaluated == -status.best_eval_return
    assert final.version == metrics(tmp_path / "run", "eval")[-1]["version"] == 30


class TwoKinds(gymnasium.Env):
    """Even seeds give short bad episodes, and odd ones long good ones."""

    observation_space = gymnasium.spaces.Box(0, 1, (1,))
    action_space = gymnasium.spaces.Discrete(100)

    def reset(self, *, seed=None, options=None):
        self.left, self.reward = (40, 1.0) if seed and seed % 2 else (2, -1.0)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.left -= 1
        return np.zeros(1, np.float32), self.reward, not self.left, False, {}


@pytest.mark.parametrize("envs", [1, 3, 8])
def test_an_evaluation_plays_the_same_episodes_on_any_number_of_envs(tmp_path, envs):
    policy = dict(type=VERSION, reward_scale=10, eval=dict(episodes=8, envs=envs, every_steps=16))
    train(dict(env=dict(factory=TwoKinds), policy=policy, stop=dict(env_steps=48)), dir="run", serial=True)

    rows = metrics(tmp_path / "run", "eval")
    assert len(rows) > 1
    for row in rows:
        assert row["seeds"] == rows[0]["seeds"]
        assert row["returns"] == [40 if seed % 2 else -2 for seed in row["seeds"]]
        assert row["eval_return"] == 19


def test_without_an_evaluator_a_training_collector_evaluates(tmp_path):
    config = dict(env=dict(factory=TwoKinds), policy=dict(type=VERSION), stop=dict(env_steps=32))
    with Turns(config, tmp_path / "run") as turns:
        assert turns.run(without=["evaluator"]).best_eval_return == 19
