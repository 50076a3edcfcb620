"""Sweeps, with real runs as their trials."""

import json
import re

import optuna
import psutil
import pytest
from gymnasium.wrappers import TimeLimit

from muster.core.config.source import ConfigSource
from muster.core.data.folder import read_json
from muster.entry import ConfigError, sweep, train
from muster.entry.sweeps.best import best_config
from muster.entry.sweeps.space import Space
from muster.entry.terminal.display import Display
from tests.support.runs import is_running, metrics, wait_until

# A trial's score is its `pay`. One that pays less than 1 stalls halfway, so that only pruning can end it.
DIAL = """
import math, time
import gymnasium

class Dial(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, pay, slot):
        self.pay, self.steps_left = math.nan if pay is None else pay, 320 if slot.mode == "collect" else math.inf

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.steps_left -= 1
        time.sleep(0.5 * (self.steps_left < 0 and self.pay < 1))
        return 0, self.pay, True, False, {}

config = dict(
    env=dict(factory=Dial, kwargs=dict(pay=1)),
    policy=dict(type="ppo", collect=dict(steps=128), learn=dict(epochs=1), eval=dict(episodes=1, every_steps=128)),
    system=dict(envs_per_collector=1),
    stop=dict(env_steps=640),
    sweep=dict(final_seeds=1, space={"env.kwargs.pay": (2, None, 5, 3, 4, 0.5)}),
)
"""
PLAIN = dict(env=dict(id="CartPole-v1"), policy=dict(type="ppo"), stop=dict(env_steps=4096))


def test_a_sweep_prunes_records_a_failure_and_goes_on_where_it_was_killed(muster, tmp_path):
    (tmp_path / "dial.py").write_text(DIAL)
    folder = tmp_path / "my ?sweep%"
    killed = muster("sweep", "dial.py", "--dir", folder)
    wait_until(lambda: (folder / "trial-2" / "metrics.jsonl").exists(), what="the third trial")
    family, first = killed.family(), (folder / "trial-0" / "summary.json").stat().st_mtime_ns
    killed.process.kill()
    killed.process.wait()
    wait_until(lambda: not any(map(is_running, family)), what="the end of its processes")
    with pytest.raises(ConfigError, match="already holds a sweep"):
        sweep("dial.py", folder)

    others, results = set(psutil.Process().children()), sweep("dial.py", folder, resume=True)

    assert (
        set(psutil.Process().children()) <= others and (folder / "trial-0" / "summary.json").stat().st_mtime_ns == first
    )
    assert results == read_json(folder / "sweep.json")
    assert [(trial["state"], trial["score"]) for trial in results["trials"]] == [
        ("complete", 2), ("failed", None), ("complete", 5), ("complete", 3), ("complete", 4), ("pruned", 0.5)
    ]  # fmt: skip
    assert "nan" in results["trials"][1]["error"].lower() and results["trials"][5]["env_steps"] < 640
    assert not list((folder / "trial-5").rglob("*.safetensors")) and metrics(folder / "trial-5", "eval")
    assert [row["version"] for row in metrics(folder / "trial-2", "learn")] == [1, 2, 3, 4, 5]
    assert results["best"] == dict(number=2, values={"env.kwargs.pay": 5}, score=5, scores=[5])
    assert read_json(folder / "final-2" / "seed-1" / "config.json")["seed"] == 1 and (folder / "sweep.png").exists()
    assert train(folder / "best.py", serial=True).final_eval_return == 5

    (tmp_path / "dial.py").write_text(DIAL.replace("epochs=1", "epochs=2"))
    with pytest.raises(ConfigError, match=r"policy\.learn\.epochs is 2, not 1"):
        sweep("dial.py", folder, resume=True)


def test_first_trials_that_fail_alike_end_the_sweep_with_their_cause():
    config = PLAIN | dict(sweep=dict(space={"env.kwargs.gravty": dict(low=1.0, high=9.0)}))
    with pytest.raises(ConfigError, match=r"The first [34] trials failed alike.*gravty"):
        sweep(config, "sweep", parallel=2)


@pytest.mark.parametrize(
    ("space", "words"),
    [
        ({"policy.learn.learning_rat": [1]}, "unknown key. Did you mean 'learning_rate'"),
        ({"policy.gamma": dict(low=0.9, high=0.9)}, "range is empty"),
        ({"policy.gamma": dict(low=0, high=1, log=True)}, "log scale cannot reach 0"),
        ({"policy.gamma": dict(min=0, max=1)}, "min: unknown key"),
        ({"policy.gamma": dict(low=0.9, high=1.1)}, "with the value 1.1: policy.gamma: should be less"),
        ({"policy.gamma": []}, "Give a list of 1 to"),
        ({"policy.gamma": 0.9}, "Give a list of 1 to"),
        ({"policy.model.hidden": [64, 64]}, "with the value 64: policy.model.hidden: should be a valid list"),
        ({"policy.learn.epochs": dict(low=1.5, high=4)}, "with the value 1.5"),
        ({"policy.learn": [{}], "policy.learn.epochs": [1]}, "policy.learn is swept as a whole"),
        ({"policy.eval.every_steps": [1, 2]}, "is the same in all trials"),
        ({}, "sweep.space"),
    ],
)
def test_a_mistake_in_the_space_is_refused_before_any_trial(space, words, tmp_path):
    with pytest.raises(ConfigError, match=re.escape(words)):
        sweep(PLAIN | dict(sweep=dict(space=space)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("in_file", [False, True])
def test_any_kind_of_value_is_drawn_and_comes_back_from_best_py(in_file, tmp_path):
    text = """dict(
        env=dict(id="CartPole-v1"), policy=dict(type="ppo", learn=dict(clip_ratio=dict(start=1, end=0, env_steps=1e5))),
        sweep=dict(space={
            "policy.gamma": dict(low=0, high=1), "policy.collect.steps": dict(low=1e2, high=1e4, log=True),
            "policy.model.hidden": [(8,), (16, 16)], "policy.learn.clip_ratio.start": dict(low=0.1, high=0.3),
            "policy.learn.learning_rate": [dict(start=1e-3, end=0, env_steps=1e5)], "env.kwargs.size": [(2, 3)],
            "env.wrappers": [WRAPPERS],
        }),
    )"""
    (tmp_path / "base.py").write_text(
        f"from gymnasium.wrappers import TimeLimit\nWRAPPERS = [TimeLimit]\nconfig = {text}"
    )
    source = ConfigSource.of("base.py" if in_file else eval(text, {"WRAPPERS": [TimeLimit]})).changed({"seed": 4})
    space, trial = Space(source.load().config), optuna.create_study(sampler=optuna.samplers.RandomSampler(0)).ask()
    space.suggest(trial)
    values = space.values(trial.params)
    assert 0 < values["policy.gamma"] < 1 and len(json.dumps(values["policy.gamma"])) < 8
    assert type(values["policy.collect.steps"]) is int and values["env.kwargs.size"] == (2, 3)

    (tmp_path / "best.py").write_text(best_config(source, space, trial.params, "It won.", Display()))
    written, expected = ConfigSource.of("best.py").load().config, source.changed(values).load().config
    assert all(written[key] == expected[key] for key in ("env", "policy", "seed")) and not written.get("sweep")
