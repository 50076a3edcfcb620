"""What holds for healthy envs, in the collector or in processes of their own."""

import threading

import numpy as np
import pytest
import torch

from muster.core.data.fragment import End
from muster.core.system.processes import thread_settings
from muster.entry import train
from tests.support.hosting import answer, open_envs, small_config
from tests.support.runs import metrics, wait_until
from tests.support.spy import seen_batches, spy_policy
from tests.support.unreliable import Locked, Reusing, Sleepy

THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


@pytest.mark.parametrize("manager", ["inline", "process"])
def test_every_step_is_stored_once_and_none_joins_two_episodes(tmp_path, manager):
    train(small_config(dict(factory=Reusing, manager=manager), spy_policy(tmp_path / "spy")), serial=True)

    stored = []
    for batch in seen_batches(tmp_path / "spy"):
        before, after = (batch.observation["observation"][batch.rows + shift] for shift in (0, 1))
        assert np.array_equal(after - before, [[0, 0, 1]] * batch.steps)
        assert np.array_equal(batch.terminated, after[:, 2] == 3)
        assert End.TRUNCATED not in batch.end
        stored += before.tolist()
    assert len(stored) == 128
    for index in (0, 1):
        own = sorted(row for row in stored if row[0] == index)
        assert own == [[index, step // 3, step % 3] for step in range(len(own))]


def test_no_env_waits_for_a_slower_one_even_across_batches(tmp_path):
    """Env 0 sleeps until env 1 has taken more steps than one batch holds."""
    sleepy = dict(sleeper=0, alarm=str(tmp_path / "alarm"), wake_after=100)
    env = dict(factory=Sleepy, kwargs=sleepy, step_timeout_seconds=60)
    config = small_config(env, spy_policy(tmp_path / "spy"))

    result = train(config, serial=True)

    first = seen_batches(tmp_path / "spy")[0]
    assert (result.env_steps, result.env_restarts, first.steps) == (128, 0, 64)
    assert (first.observation["observation"][first.rows, 0] == 0).sum() <= 2


def test_env_processes_import_no_torch_and_use_one_maths_thread(tmp_path, monkeypatch):
    """The config holds a torch class, and lock-step makes every env count in the means."""
    for name in THREAD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    env = dict(factory=Locked, manager="process", info_keys=["has_torch", "threads"])
    config = small_config(env, dict(model=dict(encoder=torch.nn.Flatten)), envs=8, env_steps=64)
    config["system"]["deterministic"] = True

    train(config, dir="run", serial=True)

    (row,) = metrics(tmp_path / "run", "learn")
    assert (row["info/has_torch"], row["info/threads"]) == (0, 1)
    assert len(list((tmp_path / "run" / "logs").glob("env-*.log"))) == 8


def test_the_user_may_ask_for_more_maths_threads(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setenv("MKL_NUM_THREADS", "2")
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    assert thread_settings() == dict(zip(THREAD_VARIABLES, "323", strict=True))


def test_of_inline_envs_the_one_that_holds_the_others_up_is_named(tmp_path):
    with open_envs(3, factory=Sleepy, kwargs=dict(sleeper=1, alarm=tmp_path / "alarm")) as envs:
        everyone = answer(envs).resets.envs
        envs.step(everyone, [0] * 3)
        wait_until(lambda: envs.receive() and len(envs.idle) == 3)
        envs.step(everyone, [0] * 3)
        stepping = threading.Thread(target=wait_until, args=(lambda: envs.receive() and len(envs.idle) == 3,))
        stepping.start()
        try:
            wait_until(lambda: envs.describe_wait().startswith("env 1 has been in a step for"), seconds=30)
        finally:
            (tmp_path / "alarm").touch()
            stepping.join()
        assert envs.describe_wait() == "stepping envs"
