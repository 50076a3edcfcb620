"""A mistake that was accepted, or a mishap, never ends a run for good or destroys what it has."""

import sys
import threading
from contextlib import suppress
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from muster.coordinator import callbacks
from muster.core.protocol import messages
from muster.entry import ConfigError, MusterError, train
from muster.policy.runtime.snapshot import Snapshot
from tests.support.counting import Count
from tests.support.envs import Tunable
from tests.support.games import RockPaperScissors
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns


def tunable(controls, env_steps):
    return small_config(dict(factory=Tunable, controls=controls), env_steps=env_steps)


@pytest.mark.parametrize(("mended", "level"), [(dict(level=2), 2), (None, 999), ({}, 999)])
def test_a_misspelt_control_can_be_mended_or_removed(mended, level, tmp_path):
    train(tunable(dict(level=1), 128), dir="run", serial=True)
    with pytest.raises(ConfigError, match="levle"):
        train(tunable(dict(levle=2), 256), dir="run", serial=True, resume=True)
    assert train(tunable(mended, 256), dir="run", serial=True, resume=True).env_steps == 256
    assert metrics(tmp_path / "run", "learn")[-1]["episode_return"] == 4 * level


def test_how_a_run_is_evaluated_can_be_mended_until_it_has_a_score():
    def config(key):
        evaluation = dict(episodes=1, every_steps=64, score=f"eval_final/{key}")
        return small_config(dict(factory=Count, info_keys=[key]), dict(eval=evaluation))

    with pytest.raises(ConfigError, match="eval_final/stpe"):
        train(config("stpe"), dir="run", serial=True)
    assert train(config("step"), dir="run", serial=True, resume=True).best_eval_score
    with pytest.raises(ConfigError, match="cannot be resumed"):
        train(config("other"), dir="run", serial=True, resume=True)


class Glitch(gymnasium.Env):
    observation_space = action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, size):
        self.size, self.steps = size, 0

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, np.float32), self.size if self.steps == 50 else 0.0, self.steps % 10 == 0, False, {}


@pytest.mark.parametrize(("size", "words"), [(1e30, "reward"), (9e18, "'reward' = 9e+18, at an env's step 50")])
def test_a_huge_reward_is_named_and_the_run_goes_on(size, words, capsys):
    policy = dict(type="sac", model=dict(hidden=[8]), collect=dict(warmup_steps=64), learn=dict(batch_size=16))
    env = dict(factory=Glitch, kwargs=dict(size=size), max_failures=9)
    result = train(
        small_config(env, policy | dict(reward_scale=1e9 if size < 1e19 else 1), 1, 128), dir="run", serial=True
    )

    assert result.stop_reason == "env_steps" and words in "".join(capsys.readouterr())
    state = Snapshot.read(Path("run/final.safetensors")).state
    assert all(np.isfinite(array).all() for component in state.values() for array in component.values())


def test_a_moved_folder_is_not_taken_for_damaged_files(tmp_path):
    config = small_config(dict(factory=RockPaperScissors), dict(eval=dict(episodes=2, every_steps=64)), env_steps=640)
    config["league"] = dict(latest_share=0, add_every_steps=64)
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.best_score and turns.ledger.version > 2)
        before = turns.ledger.model_copy(deep=True)
        (tmp_path / "run").rename(tmp_path / "moved")
        turns.coordinator.repair(list(before.snapshots.values()))
        with suppress(OSError, MusterError):
            turns.housekeeper.update()
    with Turns(config, tmp_path / "moved", resume=True) as turns:
        assert (turns.ledger.best_score, turns.ledger.snapshots) == (before.best_score, before.snapshots)


def test_a_curriculum_that_exits_is_named():
    with pytest.raises(MusterError, match=r"env\.controls raised SystemExit\('done'\)"):
        train(tunable(lambda progress: sys.exit("done") if progress.env_steps else {}, 256), serial=True)


def test_a_curriculum_that_blocks_is_named(monkeypatch):
    monkeypatch.setattr(callbacks, "PATIENCE_SECONDS", 0.05)
    release = threading.Event()
    with pytest.raises(MusterError, match=r"env\.controls has not returned"):
        callbacks.guarded(lambda _: release.wait(), "env.controls", is_serial=False)(None)
    release.set()


def test_a_workers_news_counts_once_however_often_it_is_sent(tmp_path):
    with Turns(tunable(None, 128), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.env_steps)
        worker = next(iter(turns.coordinator._roster.members))
        beat = messages.Heartbeat(worker=worker, news="a", env_restarts=2, notices=["it stumbled"])
        for _ in range(3):
            turns.coordinator.heartbeat(beat)
        status = turns.coordinator.status()
    assert status.env_restarts == 2 and sum("it stumbled" in notice.text for notice in status.notices) == 1


def test_a_run_that_ends_before_its_first_batch_is_full_says_so(tmp_path):
    config = small_config(dict(factory=Tunable), dict(collect=dict(steps=4096))) | dict(stop=dict(seconds=1e-3))
    (warning,) = train(config, serial=True).warnings
    assert "policy.collect.steps" in warning and "warm" not in warning
