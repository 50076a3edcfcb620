"""Evaluation for a paper: the metric that picks the best, fresh seeds at the end, sampling and kept policies."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from muster.entry import ConfigError, evaluate, train
from muster.policy import load
from tests.support.envs import Bandit, Counter
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.turns import Turns

CARTPOLE = dict(id="CartPole-v1")


class Tiring(gymnasium.Wrapper):
    """Each episode pays more than the last, and succeeds less."""

    episode = 0

    def step(self, action):
        self.episode += 1
        return self.env.step(action)[0], self.episode, True, False, {"task": {"success": 1 / self.episode}}


def tiring(**evaluation):
    env = dict(factory=lambda: Bandit(spaces.Discrete(2), float), wrappers=[Tiring], info_keys=["task.success"])
    config = small_config(env, dict(eval=dict(episodes=1, every_steps=64) | evaluation), env_steps=192)
    config["system"]["deterministic"] = True
    return config


@pytest.mark.parametrize(
    ("score", "version", "value"), [("eval_return", 3, 3), ("eval_final/task.success", 1, 1), ("-eval_return", 1, -1)]
)
def test_the_score_picks_the_best_policy(score, version, value):
    result = train(tiring(score=score), dir="run", serial=True)
    assert (result.best_version, result.best_eval_score, load("run").version) == (version, value, version)
    assert result.final_eval_return == 4


def test_the_score_stops_the_run(capsys):
    config = tiring(score="eval_final/task.success") | dict(stop=dict(eval_score=0.9))
    result = train(config, serial=True)
    assert (result.stop_reason, result.final_eval_score) == ("eval_score", 0.5)
    assert "task.success 0.5 and a return of 2 on 1 fresh" in capsys.readouterr().out.splitlines()[-1]


def test_a_score_that_the_env_never_gives_fails_the_run():
    config = tiring(score="eval_final/absent")
    config["env"]["info_keys"] = ["absent"]
    with pytest.raises(ConfigError, match=r"policy\.eval\.score: .* has no eval_final/absent"):
        train(config, serial=True)


def test_the_final_evaluation_plays_fresh_seeds_once_though_the_coordinator_is_lost_meanwhile(tmp_path):
    config = small_config(CARTPOLE, dict(eval=dict(episodes=3, every_steps=64, final_episodes=5)))
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.stop_reason and not turns.ledger.evaluations_due)
        assert turns.ledger.final_row is None

    result = train(config, dir="run", resume=True, serial=True)

    seeds = result.final_eval.seeds
    assert len(set(seeds) - set(metrics(tmp_path / "run", "eval")[0]["seeds"])) == 5
    assert evaluate("run", episodes=5, seed=seeds[0])["mean_return"] == result.final_eval_return
    assert train(config, dir="run", resume=True, serial=True).phase_seconds == result.phase_seconds


def test_no_final_episodes_means_no_final_evaluation():
    assert train(tiring(final_episodes=0), serial=True).final_eval is None


@pytest.mark.parametrize("policy", [{}, dict(type="sac", learn={}, model=dict(hidden=[8]))])
def test_sampled_episodes_follow_from_their_seeds_alone(policy, tmp_path):
    env = dict(id="Pendulum-v1", max_episode_steps=10)
    train(small_config(env, policy | dict(eval=dict(episodes=4, sample=True)), env_steps=64), dir="run", serial=True)
    (row,) = metrics(tmp_path / "run", "eval")

    same = dict(episodes=4, seed=row["seeds"][0])
    assert evaluate("run", **same, set={"policy.eval.envs": 3})["returns"] == row["returns"]
    assert evaluate("run", **same, sample=False)["returns"] != row["returns"]
    assert np.ptp([load("run").act([1, 0, 0]) for _ in range(5)]) > 0


def test_policies_are_kept_along_the_run_also_across_a_lost_coordinator(tmp_path):
    config = small_config(CARTPOLE, env_steps=448) | dict(checkpoint=dict(policy_every_steps=1e2))
    with Turns(config, tmp_path / "run") as turns:
        while turns.ledger.version < 4:  # with no update of the folder, so none is copied yet
            for worker in turns.workers.values():
                worker.turn(0)
    train(config, dir="run", resume=True, serial=True)

    kept = {path.stem: load(path).version for path in (tmp_path / "run" / "policies").iterdir()}
    assert kept == {"128": 2, "256": 4, "320": 5, "448": 7}
    assert len(list((tmp_path / "run" / "snapshots").iterdir())) <= 3


def test_evaluate_scores_a_changed_env_and_leaves_the_callers_generators_alone():
    config = small_config(dict(factory=Counter, controls=lambda progress: {}))
    train(config, dir="run", serial=True)
    state = np.random.get_state()[1].copy()
    assert evaluate("run", 1e1, set={"env.kwargs.lengths": [6]}, config=config)["returns"] == [6] * 10
    assert (np.random.get_state()[1] == state).all()
    with pytest.raises(ConfigError, match="episodes"):
        evaluate("run", episodes=0)


@pytest.mark.parametrize(
    ("policy", "stop", "words"),
    [
        (dict(eval=dict(score="is_success")), {}, r"policy\.eval\.score: 'is_success' is not one of"),
        (dict(type="dqn", learn={}, eval=dict(sample=True)), {}, r"policy\.eval\.sample"),
        ({}, dict(eval_score=1), r"stop\.eval_score needs evaluations"),
        (dict(eval=dict(every_steps=None, final_episodes=5)), {}, r"policy\.eval\.final_episodes needs"),
    ],
)
def test_what_could_not_take_effect_is_refused(policy, stop, words):
    with pytest.raises(ConfigError, match=words):
        train(small_config(CARTPOLE, policy) | dict(stop=stop), serial=True)
