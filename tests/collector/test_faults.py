"""An env that fails is restarted alone, and leaves neither a process nor a false step behind."""

import socket
from types import SimpleNamespace

import numpy as np
import pytest

from muster.core.data.fragment import End, Fragment
from muster.core.system.errors import MusterError
from muster.core.system.processes import is_alive
from muster.entry import train
from tests.support.hosting import answer, open_envs, small_config
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns
from tests.support.unreliable import EPISODES_PER_LIFE, Flaky, lives

FAULTS = ["print", "raise", "exit", "hang"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Four env processes, each with a child, until each that failed is being learned from again."""
    folder = tmp_path_factory.mktemp("faults")
    flaky = dict(notes=str(folder), faults=FAULTS, has_child=True, step_seconds=[0.005])
    env = dict(factory=Flaky, kwargs=flaky, step_timeout_seconds=2)

    def all_are_back():
        newest = max((folder / "spy").glob("*.batch"), default=None)
        rows = Fragment.from_bytes(newest.read_bytes()).observation["observation"] if newest else []
        return {index for index, episode, _ in rows if episode >= (EPISODES_PER_LIFE if index else 4)} == {0, 1, 2, 3}

    with Turns(small_config(env, spy_policy(folder / "spy"), envs=4, env_steps=None), folder / "run") as turns:
        status = turns.run(until=all_are_back)
        alive = [[[is_alive(pid) for pid in life["pids"]] for life in lives(folder, index)] for index in range(4)]
    return SimpleNamespace(folder=folder, status=status, alive=alive, batches=seen_batches(folder / "spy"))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("raise", ["RuntimeError: the solver diverged", "Traceback", "unreliable.py"]),
        ("exit", ["exited with code 7", "licence server lost"]),
        ("hang", ["it hung", "step_timeout_seconds (2 s)"]),
    ],
)
def test_the_cause_is_told_with_the_host_the_env_and_its_seed(run, fault, words):
    index = FAULTS.index(fault)
    (notice,) = [notice.text for notice in run.status.notices if f": env {index} " in notice.text]
    seed = lives(run.folder, index)[0]["seed"]
    assert notice.startswith(f"collector-0 on {socket.gethostname()}: env {index} (seed {seed}) failed at step 37")
    assert [word for word in words if word not in notice] == []


def test_only_the_failed_envs_restart_and_their_children_are_ended(run):
    assert run.alive == [[[True, True]], *[[[False, False], [True, True]]] * 3]
    assert (run.status.env_restarts, run.status.restarts) == (3, 0)


def test_no_process_is_left_after_the_run(run):
    pids = [pid for index in range(4) for life in lives(run.folder, index) for pid in life["pids"]]
    assert len(pids) == 14
    assert not any(map(is_alive, pids))


def test_a_failed_life_is_cut_after_its_last_good_step_and_batches_stay_full(run):
    seen = Fragment.join(run.batches)
    index, episode, t = seen.observation["observation"][seen.first_rows + seen.length].T
    assert np.array_equal(seen.end, np.where(t == 10, End.TERMINATED, End.CUT))
    for failed in (1, 2, 3):
        first_life = (index == failed) & (episode < EPISODES_PER_LIFE)
        assert seen.length[first_life].sum() == 36
        assert not set(seen.stream[first_life]) & set(seen.stream[~first_life])
    assert {batch.steps for batch in run.batches} == {64}


def test_what_an_env_prints_goes_to_its_log(run):
    log = run.folder / "run" / "logs" / "env-0.log"
    assert log.read_text().splitlines() == ["a line from Python", "a line from C"]


def test_an_env_that_calls_exit_while_its_thread_runs_on_is_restarted(tmp_path):
    with open_envs(factory=Flaky, kwargs=dict(notes=tmp_path, faults=["quit"], at_step=1), manager="process") as envs:
        envs.step(answer(envs).resets.envs, [0])
        assert answer(envs).lost == [0]
        assert not is_alive(lives(tmp_path, 0)[0]["pids"][0])


def test_values_that_are_not_finite_are_named_and_never_learned_from(tmp_path, capsys):
    env = dict(factory=Flaky, kwargs=dict(notes=str(tmp_path), faults=["nan", "infinite", "raise", None], at_step=7))

    result = train(small_config(env, spy_policy(tmp_path / "spy"), envs=4), serial=True)

    said, seen = capsys.readouterr().out, Fragment.join(seen_batches(tmp_path / "spy"))
    for index, field in enumerate(["observation", "reward"]):
        seed = lives(tmp_path, index)[0]["seed"]
        assert f"env {index} (seed {seed}) failed at step 7: its {field!r} is NaN or infinite" in said
    assert (result.env_restarts, seen.steps, set(seen.reward)) == (3, 128, {1})
    assert np.isfinite(seen.observation["observation"]).all()


def test_failing_again_and_again_stops_the_run_unless_long_lives_lie_between(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("muster.collector.envs.failures._HEALTHY_STEPS", 10)

    def run_with(at_step):
        (notes := tmp_path / str(at_step)).mkdir()
        flaky = dict(notes=str(notes), faults=["raise"], at_step=at_step, faulty_lives=99)
        return train(small_config(dict(factory=Flaky, kwargs=flaky, max_failures=3), envs=1), serial=True)

    assert run_with(at_step=11).env_restarts == 12
    said = capsys.readouterr().out
    assert (said.count("It is being restarted"), said.count("Traceback")) == (12, 1)
    with pytest.raises(MusterError, match=r"(?s)the solver diverged.*failed 3 times \(env.max_failures\)"):
        run_with(at_step=10)


def test_an_evaluation_plays_a_lost_episode_again_from_its_start(tmp_path):
    flaky = dict(kwargs=dict(notes=str(tmp_path), faults=[None]), eval_kwargs=dict(faults=["raise"], at_step=4))
    policy = dict(eval=dict(episodes=5, envs=2))

    result = train(small_config(dict(factory=Flaky, **flaky), policy), dir="run", serial=True)

    assert result.env_restarts == 2
    assert metrics(tmp_path / "run", "eval")[0]["returns"] == [10] * 5
