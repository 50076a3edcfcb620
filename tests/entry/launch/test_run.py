"""Whole runs, through the command line, with real processes."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from muster.core.config.source import BUNDLED, ConfigSource
from muster.core.system.errors import MusterError
from muster.entry.tools.check import check
from muster.policy import Pacing
from tests.support.policies import VERSION
from tests.support.runs import is_running, metrics, summary, wait_for_status, wait_until

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")

ENDLESS = ["--set", "stop={}", "--set", "policy.collect.steps=256", "--set", "policy.learn.epochs=1"]

LOGGED = {
    *("episode_return", "policy_loss", "value_loss", "entropy", "kl", "clip_fraction", "explained_variance"),
    *("gradient_norm", "lag", "learning_rate"),
    *("seconds/collector/env", "seconds/collector/acting", "seconds/learner/learning", "seconds/learner/waiting"),
}


def test_the_main_job_solves_cartpole_in_separate_processes(muster, tmp_path):
    folder = tmp_path / "my run"
    command = muster("run", "cartpole_ppo", "--dir", folder, "--set", "system.deterministic=True")
    status = wait_for_status(folder, lambda status: len(status.workers) == 4)
    family = command.family()
    output = command.finish()

    assert sorted(worker.name for worker in status.workers) == ["collector-0", "collector-1", "evaluator", "learner"]
    assert len({status.pid, *(worker.pid for worker in status.workers)} & {child.pid for child in family}) == 5
    assert not any(map(is_running, family))
    assert "Reached stop.eval_return" in output and "\x1b" not in output
    assert summary(folder).items() >= dict(stop_reason="eval_return", dropped_steps=0, restarts=0).items()

    rows = metrics(folder, "learn")
    assert set(rows[0]) >= LOGGED
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("learn/entropy")] == [
        (row["env_steps"], pytest.approx(row["entropy"])) for row in rows
    ]
    assert len(list((folder / "snapshots").iterdir())) <= 4
    assert json.loads(muster("eval", folder, "--json").finish())["mean_return"] >= 475


def test_a_di_engine_config_runs_as_a_script(tmp_path):
    """Its value normalization is on, and its collectors are not the learner's process."""
    subprocess.run([sys.executable, BUNDLED / "cartpole_di_engine.py"], check=True)

    (folder,) = (tmp_path / "runs").iterdir()
    assert json.loads((folder / "config.json").read_text())["policy"]["learn"]["value_norm"]
    assert summary(folder)["best_eval_return"] >= 195


@posix_only
def test_ctrl_c_checkpoints_and_ends_every_process(muster, tmp_path):
    command = muster("run", "cartpole_ppo", "--dir", "run", *ENDLESS)
    wait_for_status(tmp_path / "run", lambda status: status.version >= 2)
    family = command.family()
    command.process.send_signal(signal.SIGINT)
    output = command.finish(130)

    result = summary(tmp_path / "run")
    assert "no stop condition" in output and "--resume" in output
    assert result["stop_reason"] == "interrupted"
    assert list((tmp_path / "run" / "checkpoints").glob(f"*-v{result['version']}.safetensors"))
    assert not any(map(is_running, family))


def test_no_process_outlives_a_killed_launcher(muster, tmp_path):
    command = muster("run", "cartpole_ppo", "--dir", "run", *ENDLESS)
    wait_for_status(tmp_path / "run", lambda status: status.version >= 1)
    family = command.family()
    command.process.kill()
    assert len(family) >= 6
    wait_until(lambda: not any(map(is_running, family)))


def is_supervisor(process):
    with suppress(psutil.Error):  # git, which is asked for the code's commit, comes and goes
        return any("launch.supervisor" in argument for argument in process.cmdline())


@posix_only
def test_nor_does_any_outlive_one_that_is_killed_as_the_run_starts(muster, tmp_path):
    command = muster("run", "cartpole_ppo", *ENDLESS)
    (supervisor,) = wait_until(lambda: list(filter(is_supervisor, command.family())))
    supervisor.suspend()
    wait_until(lambda: command.process.num_threads() > 1)  # it is sending the run to the supervisor
    command.process.kill()
    supervisor.resume()
    wait_until(lambda: not is_running(supervisor))


FAILING = """
import dataclasses, os
from muster.policy import PPO

class Learn(PPO.learn):
    def learn(self, batch, command):
        {failure}

config = dict(
    env=dict(id="CartPole-v1"), policy=dict(type=dataclasses.replace(PPO, learn=Learn), collect=dict(steps=256))
)
"""


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("raise ValueError('no good')", ["Error: learner on ", "ValueError: no good", 'failing.py", line 7']),
        ("print('last words'); os._exit(7)", ["Error: learner: It exited with code 7", "last words"]),
    ],
    ids=["raises", "dies"],
)
def test_a_failing_worker_ends_every_process_and_its_cause_is_shown(muster, tmp_path, failure, cause):
    (tmp_path / "failing.py").write_text(FAILING.format(failure=failure))
    command = muster("run", "failing.py", "--dir", "run")
    wait_until(lambda: command.family() and (tmp_path / "run" / "summary.json").exists())
    output = command.finish(1)

    assert all(part in output for part in cause), output
    assert summary(tmp_path / "run")["stop_reason"] == "failed"
    assert not any(map(is_running, command.family()))


def test_check_makes_updates_however_long_the_warm_up_is(capsys):
    assert check(ConfigSource.of("cartpole_dqn")) == 0
    assert "2 updates" in capsys.readouterr().out


def test_check_reaches_learn_mode_though_it_cannot_shrink_the_batch():
    def learn(self, batch, command):
        raise ValueError(f"learning from {batch.steps} steps")

    failing = type("Failing", (VERSION.learn,), dict(learn=learn))
    own = dataclasses.replace(VERSION, pacing=lambda _: Pacing(steps=200), learn=failing)
    config = dict(env=dict(id="CartPole-v1"), policy=dict(type=own, preprocess=[dict(type="normalize")]))
    with pytest.raises(MusterError, match="learning from 200 steps"):
        check(ConfigSource.of(config))


def test_check_tries_the_config_and_prints_it_resolved(muster, tmp_path):
    output = muster("check", "pendulum_ppo", "--set", "policy.learn.epochs=3").finish()

    config, end = json.JSONDecoder().raw_decode(output, output.index("{"))
    assert config["policy"]["learn"].items() >= dict(epochs=3, clip_ratio=0.2).items()
    assert config["stop"]["env_steps"] == 200_000
    assert "3 updates" in output[end:]
    assert not (tmp_path / "runs").exists()
