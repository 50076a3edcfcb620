"""Curricula: controls are a batch's orders, and take effect at a reset."""

from contextlib import closing

import gymnasium
import numpy as np
import pytest

from muster.entry import ConfigError, MusterError, evaluate, train
from tests.machines.cluster import TOKEN, Cluster
from tests.support.envs import Tunable
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns

FALLING = dict(level=dict(start=0, end=-4, env_steps=256))


def column(folder, name, kind="learn"):
    return [row[name] for row in metrics(folder, kind)]


@pytest.mark.parametrize("env", [{}, dict(manager="process"), dict(kwargs=dict(crash_at=50), max_failures=99)])
def test_every_episode_starts_with_the_latest_controls_the_first_and_a_restarted_ones_too(env, tmp_path):
    env = env | dict(factory=Tunable, controls=FALLING, wrappers=[gymnasium.wrappers.RecordEpisodeStatistics])
    config = small_config(env, env_steps=256) | dict(policy=spy_policy(tmp_path / "spy"))
    train(config, dir="run", serial=True)

    assert column(tmp_path / "run", "controls/level") == [0, -1, -2, -3]
    for number, batch in enumerate(seen_batches(tmp_path / "spy")):
        shown = batch.observation["observation"][batch.rows, 0]
        assert np.isin(shown, [-number, min(0, 1 - number)]).all() and (shown == -number).mean() > 0.8


@pytest.mark.parametrize("policy", [{}, dict(type="es", collect=dict(population=4), learn={})])
def test_evaluation_has_its_own_controls(policy, tmp_path):
    env = dict(factory="tests.support.envs:Tunable", controls=dict(level=2), eval_controls=dict(level=5))
    config = small_config(env, policy | dict(eval=dict(episodes=1)), env_steps=64)
    assert train(config, dir="run", serial=True).best_eval_return == 20
    assert set(column(tmp_path / "run", "episode_return")) == {8}
    assert evaluate("run", 1, set={"env.eval_controls.level": 7}, config=config)["returns"] == [28]


def follows_results(progress):
    rows = progress.learn or {}, progress["eval"] or {}
    bonus = rows[0].get("episode_return", 0) / 4 + rows[1].get("version", 0) + rows[0].get("episodes", 0)
    return {"level": np.float32(progress.controls.get("level", 0) + 1 + bonus / 8)}


def adaptive(**system):
    env = dict(factory=Tunable, controls=follows_results)
    config = small_config(env, dict(eval=dict(episodes=1, every_steps=64)), env_steps=384)
    return config | dict(system=config["system"] | system)


def test_a_function_gives_the_same_controls_in_turns_and_over_http(tmp_path, monkeypatch):
    config = adaptive(deterministic=True, transport="http", heartbeat_timeout_seconds=60)
    train(config, dir="serial", serial=True)
    monkeypatch.setenv("MUSTER_TOKEN", TOKEN)
    with closing(Cluster(tmp_path)) as cluster:
        run = cluster.serve(config)
        for role in ("learner", "collector"):
            cluster.join(run, role)
        run.wait_for(lambda status: status.phase == "ended")
    levels = column(tmp_path / "serial", "controls/level")
    assert column(run.folder, "controls/level") == levels == sorted(set(levels))


def test_a_lost_coordinator_does_not_ask_again_for_an_open_batch(tmp_path):
    with Turns(adaptive(), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 2)
        ordered = [batch.orders.controls["level"] for batch in turns.ledger.batches]

    def edited(progress):
        return dict(level=-1)

    edited.__qualname__, config = "follows_results", adaptive()
    config["env"]["controls"] = edited
    train(config, dir="run", resume=True, serial=True)
    assert column(tmp_path / "run", "controls/level")[2:] == [*ordered, -1, -1]


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (dict(controls=dict(levle=1)), "env.controls: .* attribute 'levle'. Did you mean 'level'"),
        (dict(eval_controls=dict(levle=1)), "env.eval_controls: .* attribute 'levle'"),
        (dict(controls=dict(step=1)), "'step' is a method"),
        (dict(controls=dict(unwrapped=1)), "cannot set 'unwrapped'"),
        (dict(controls=dict(level=dict(start=1, end=2))), r"env.controls: level\.env_steps"),
        (dict(controls=dict(level=float("nan"))), "env.controls: level must be a finite"),
        (dict(eval_controls=FALLING), "env.eval_controls: level must be"),
        (dict(controls=lambda progress: None), "env.controls: what the function returns: must be a dict"),
        (dict(controls="math:pi"), "env.controls: .* not a function"),
        (dict(wrappers=[lambda env: None]), "env.wrappers.0 gave a NoneType"),
        (dict(wrappers=[gymnasium.wrappers.TimeLimit]), "env.wrappers.0 cannot wrap .*max_episode_steps"),
        (dict(wrappers=[gymnasium.Wrapper(Tunable())]), "env.wrappers: number 0 is a Wrapper"),
    ],
)
def test_a_mistake_is_named_before_anything_is_learned(env, words, tmp_path):
    with pytest.raises(ConfigError, match=words):
        train(small_config(dict(factory=Tunable) | env, dict(eval=dict(episodes=1))), dir="run", serial=True)
    assert not any(path.read_text() for path in tmp_path.glob("run/metrics.jsonl"))


def test_a_function_that_raises_fails_the_run_with_its_traceback():
    with pytest.raises(MusterError, match=r"(?s)env.controls failed at env step 0: TypeError.*test_controls\.py"):
        train(small_config(dict(factory=Tunable, controls=lambda progress: progress.learn["x"])), serial=True)


class Worded(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(view=gymnasium.spaces.Discrete(2), mission=gymnasium.spaces.Text(9))
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return dict(view=1, mission="go"), {}

    def step(self, action):
        return self.reset()[0], 0, True, False, {}


def test_the_error_for_a_text_part_gives_the_wrapper_that_drops_it():
    with pytest.raises(ConfigError, match="To drop 'mission', set") as caught:
        train(small_config(dict(factory=Worded)), serial=True)
    wrappers = eval(str(caught.value).partition("env.wrappers=")[2])
    assert train(small_config(dict(factory=Worded, wrappers=wrappers)), serial=True).updates
