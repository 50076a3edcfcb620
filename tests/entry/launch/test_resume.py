import shutil

import numpy as np
import pytest

from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.learner.checkpoints import FORMAT
from muster.policy.runtime.snapshot import Snapshot
from tests.support.runs import metrics
from tests.support.turns import Turns


def dqn(env_steps, collectors=1, **policy):
    return dict(
        name="dqn",
        env=dict(id="CartPole-v1"),
        policy=dict(
            type="dqn",
            model=dict(hidden=[8]),
            preprocess=[dict(type="normalize")],
            collect=dict(steps=100, warmup_steps=200, epsilon=dict(start=1, end=0, env_steps=2000)),
            learn=dict(batch_size=8, updates_per_step=0.05, replay=dict(size=5000, prioritized=True)),
            eval=dict(episodes=1, every_steps=500),
        )
        | policy,
        stop=dict(env_steps=env_steps),
        system=dict(collectors=collectors),
    )


def private_state(folder, version):
    (path,) = (folder / "checkpoints").glob(f"*-v{version}.safetensors")
    return FORMAT.load(path.read_bytes(), path)["private"]


def test_a_moved_run_carries_on_with_more_collectors_and_a_larger_budget(tmp_path):
    whole = train(dqn(2000), dir="whole", serial=True)
    first = train(dqn(1000), dir="first", serial=True)
    before = private_state(tmp_path / "first", 10)
    shutil.move("first", "moved here")

    second = train(dqn(2000, collectors=3), dir="moved here", serial=True, resume=True)

    folder = tmp_path / "moved here"
    course = [
        [(row["env_steps"], row["updates"], row["epsilon"]) for row in metrics(each, "learn")]
        for each in (folder, tmp_path / "whole")
    ]
    assert course[0] == course[1]  # one rising axis, the same schedule, and no burst of updates
    assert (second["updates"], second["restarts"], second["dropped_steps"]) == (whole["updates"], 0, 0)
    assert second["best_eval_return"] == max(row["eval_return"] for row in metrics(folder, "eval"))
    assert second["best_eval_return"] >= first["best_eval_return"]
    assert Snapshot.read(folder / "final.safetensors").state["observation_normalizer"]["parts.0.count"] == 2000

    after = private_state(folder, 20)
    old, new = before["replay"]["priorities"], after["replay"]["priorities"]
    assert (np.count_nonzero(old), np.count_nonzero(new), after["optimizer"]["steps"]) == (1000, 2000, 90)
    assert (new[: len(old)] == old)[(old != 0) & (old != 1)].mean() > 0.3  # those that were not drawn again
    assert all(np.array_equal(before["target"][name], array) for name, array in after["target"].items())


def test_a_run_that_has_ended_repeats_its_outcome(tmp_path):
    first = train(dqn(300), dir="run", serial=True)
    rows = (tmp_path / "run" / "metrics.jsonl").read_text()
    assert train(dqn(300), dir="run", serial=True, resume=True) == first
    assert (tmp_path / "run" / "metrics.jsonl").read_text() == rows


def test_a_change_that_cannot_be_resumed_is_refused_with_the_difference(tmp_path):
    train(dqn(100), dir="run", serial=True)
    with pytest.raises(ConfigError, match=r"policy\.model\.hidden is \[16\], not \[8\]"):
        train(dqn(200, model=dict(hidden=[16])), dir="run", serial=True, resume=True)
    assert (tmp_path / "run" / "summary.json").exists()


def test_without_a_folder_the_newest_unfinished_run_of_the_same_config_is_resumed(tmp_path):
    for name, config in (("ours", dqn(400)), ("newer, but another", dqn(400, gamma=0.5))):
        with Turns(config, tmp_path / "runs" / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 2)

    resumed = train(dqn(400), serial=True, resume=True)
    fresh = train(dqn(400), serial=True, resume=True)

    assert (resumed["dir"], resumed["restarts"], resumed["env_steps"]) == (str(tmp_path / "runs" / "ours"), 1, 400)
    assert len(list((tmp_path / "runs").iterdir())) == 3
    assert fresh["restarts"] == 0


def test_a_second_coordinator_on_a_folder_is_refused(tmp_path):
    with Turns(dqn(100), tmp_path / "run"), pytest.raises(ConfigError, match="Another coordinator is running"):
        train(dqn(100), dir="run", serial=True, resume=True)


def test_a_new_run_starts_from_another_runs_weights(tmp_path):
    train(dqn(600), dir="old", serial=True)
    train(dqn(100, init_from=tmp_path / "old" / "final.safetensors") | dict(seed=1), dir="new", serial=True)

    old, new = (Snapshot.read(tmp_path / name / "final.safetensors").state for name in ("old", "new"))
    target = private_state(tmp_path / "new", 1)["target"]
    assert new["observation_normalizer"]["parts.0.count"] == 700
    for name, array in old["network"].items():  # the new run is all warm-up
        assert np.array_equal(array, new["network"][name]) and np.array_equal(array, target[f"network.{name}"])
    with pytest.raises(ConfigError, match=r"policy\.init_from: .*does not fit"):
        train(dqn(100, init_from="old", model=dict(hidden=[4])), serial=True)
