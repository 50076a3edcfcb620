"""An evaluation episode whose env fails is tried once more, and then counts as the worst."""

import math
from pathlib import Path

import pytest

from muster.core.system.seeding import evaluation_seeds
from muster.entry import MusterError, evaluate, train
from tests.support.counting import Count
from tests.support.games import RockPaperScissors
from tests.support.hosting import small_config
from tests.support.runs import metrics

SEEDS = evaluation_seeds(0, 4)


class Fragile(Count):
    """Each step costs 1, so an episode that breaks off early would look good."""

    def __init__(self, bad_seeds, tries):
        super().__init__()
        self.bad_seeds, self.tries = bad_seeds, tries

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed)

    def pay(self, action):
        if self.seed not in self.bad_seeds:
            return -1.0
        with Path(self.tries).open("a") as file:
            print(self.seed, file=file)
        return math.nan


def fragile(tmp_path, bad_seeds):
    env = dict(factory=Fragile, kwargs=dict(bad_seeds=bad_seeds, tries=str(tmp_path / "tries")))
    return small_config(env, dict(eval=dict(episodes=4, every_steps=64, final_episodes=0)), env_steps=256)


def test_a_seed_that_always_fails_is_counted_named_and_never_raises_the_score(tmp_path):
    result = train(fragile(tmp_path, SEEDS[1:2]), dir="run", serial=True)

    rows = metrics(tmp_path / "run", "eval")
    assert result.stop_reason == "env_steps" and result.best_version is not None
    assert len((tmp_path / "tries").read_text().split()) == 2 * len(rows) == 2 * result.failed_eval_episodes
    assert all(row["eval_failed_episodes"] == 1 and row["returns"][1] == min(row["returns"]) <= -2 for row in rows)
    assert any(f"--seed {SEEDS[1]}" in text for text in result.warnings)


def test_a_failed_episode_is_no_success(tmp_path):
    config = fragile(tmp_path, SEEDS[:3])
    config["env"]["info_keys"], config["policy"]["eval"]["score"] = ["step"], "eval_final/step"
    train(config, dir="run", serial=True)
    assert all(row["eval_final/step"] == -row["returns"][3] / 4 for row in metrics(tmp_path / "run", "eval"))


def test_a_run_whose_every_evaluation_episode_fails_ends_with_the_cause(tmp_path):
    with pytest.raises(MusterError, match=r"(?is)every evaluation episode failed twice|reward"):
        train(fragile(tmp_path, SEEDS), serial=True)


class BrittleGame(RockPaperScissors):
    """The first side always wins, but the game with seed 1 crashes."""

    def reset(self, seed=None, options=None):
        self.seed = seed
        return super().reset()

    def step(self, actions):
        if self.seed == 1:
            raise RuntimeError("the board fell over")
        return super().step(dict(left=1, right=0))


def test_a_game_that_fails_counts_as_a_loss():
    config = small_config(dict(factory=BrittleGame), env_steps=64)
    train(config, dir="run", serial=True)
    with pytest.warns(UserWarning):
        scores = evaluate("run", 4, against="random", config=config)
    assert scores["failed_seeds"] == [1] and (scores["wins"], scores["draws"], scores["losses"]) == (2, 0, 2)
    assert scores["eval_against/random"] == scores["mean_return"] == 0
