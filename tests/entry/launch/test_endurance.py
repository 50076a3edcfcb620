"""Real processes that are killed, paused, interrupted or delayed, and runs that go on for long."""

import os
import pathlib
import signal
import subprocess
import sys
from collections import Counter

import gymnasium
import psutil
import pytest

from muster.core.system.logs import MAX_LOG_BYTES
from muster.entry import train
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Bandit
from tests.support.policies import VERSION
from tests.support.runs import ROOT, is_running, metrics, summary, wait_for_status, wait_until
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns

posix_only = pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")


def test_killing_each_role_loses_no_accepted_step_and_counts_none_twice():
    command = [sys.executable, "-m", "benchmarks.chaos", "audit", "--algorithm=dqn", "--kills=3"]
    chaos = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)

    assert chaos.returncode == 0, chaos.stdout + chaos.stderr
    assert "{'coordinator': 1, 'learner': 1, 'collector': 1}" in chaos.stdout
    assert "0 lost, 0 duplicated" in chaos.stdout


NOISY = """
import os, pathlib, time, gymnasium

class Noisy(gymnasium.Wrapper):
    def step(self, action):
        print("x" * 10_000)
        if os.path.exists("slow"):
            pathlib.Path("stuck").touch()
            time.sleep(600)
        return super().step(action)

config = dict(
    env=dict(factory=lambda: Noisy(gymnasium.make("CartPole-v1"))),
    policy=dict(type="ppo", collect=dict(steps=256), learn=dict(epochs=1), eval=dict(every_steps=None)),
    system=dict(collectors=1, heartbeat_timeout_seconds=600),
)
"""


@posix_only
def test_a_paused_learner_holds_collectors_back_and_sigterm_ends_a_long_step(muster, tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    folder, command = tmp_path / "run", muster("run", "noisy.py", "--dir", "run")
    status = wait_for_status(folder, lambda status: status.env_steps * 10_000 > 4 * MAX_LOG_BYTES)
    (learner,) = (psutil.Process(worker.pid) for worker in status.workers if worker.role == "learner")
    family = command.family()

    learner.suspend()
    status = wait_for_status(folder, lambda status: status.env_steps == 256 * (status.version + 2))
    assert "learner" in status.waiting_for
    logs = [folder / "logs" / name for name in ("collector-0.log", "collector-0.1.log")]
    wait_until(lambda: all(log.exists() and log.stat().st_size <= MAX_LOG_BYTES for log in logs))
    assert wait_for_status(folder, bool).env_steps <= 256 * (status.version + 3)
    (tmp_path / "slow").touch()
    learner.resume()

    wait_until((tmp_path / "stuck").exists)
    command.process.send_signal(signal.SIGTERM)
    command.finish(143, seconds=60)
    assert list((folder / "checkpoints").glob(f"*-v{summary(folder)['version']}.safetensors"))
    assert not any(map(is_running, family))


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if sys.platform != "linux" or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "small", disk]).returncode:
        pytest.skip("mounting a small disk needs root on Linux")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_stops_the_run_clearly_and_it_resumes(small_disk, muster):
    folder, changes = small_disk / "run", ["--set=policy.learn.epochs=1", "--set=policy.eval.every_steps=None"]
    command = muster("run", "cartpole_ppo", "--dir", folder, "--set=stop={}", *changes)
    wait_for_status(folder, lambda status: status.version >= 3)
    with pytest.raises(OSError, match="No space"), (small_disk / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(4096))
    output = command.finish(1)
    assert "Traceback" not in output and "--resume" in output
    assert "No space left" in output or "disk is full" in output

    (small_disk / "filler").unlink()
    budget = 512 * ((folder / "metrics.jsonl").read_text().count("\n") + 4)
    muster(
        "run", "cartpole_ppo", "--dir", folder, "--resume", "--serial", f"--set=stop={dict(env_steps=budget)}", *changes
    ).finish()
    assert (summary(folder)["env_steps"], summary(folder)["dropped_steps"]) == (budget, 0)


def test_nothing_grows_over_a_hundred_thousand_episodes(tmp_path):
    config = dict(
        env=dict(factory=lambda: Bandit(gymnasium.spaces.Discrete(2), pay=float)),
        policy=dict(type="ppo", model=dict(hidden=[4]), collect=dict(steps=500), learn=dict(epochs=1, batch_size=500)),
        stop=dict(env_steps=100_000),
        checkpoint=dict(every_updates=5),
        system=dict(collectors=1, envs_per_collector=250),
    )
    folder, process = tmp_path / "run", psutil.Process()

    def measure():
        grows = ("metrics", "events", ".steps")
        files = [path for path in folder.rglob("*.*") if not any(word in path.name for word in grows)]
        return (
            len(process.open_files()),
            len(files),
            sum(path.stat().st_size for path in files),
            process.memory_info().rss,
        )

    with Turns(config, folder) as turns:
        turns.run(until=lambda: turns.ledger.version == 80)
        early = measure()
        turns.run(until=lambda: turns.ledger.version == 195)
        late = measure()
        assert turns.run().episodes == 100_000

    assert late[0] == early[0] and late[1] <= early[1] + 3
    assert late[2] < 1.2 * early[2] and late[3] < 1.02 * early[3]


def test_files_that_are_briefly_locked_are_tried_again(tmp_path, monkeypatch):
    refusals = Counter()

    def locked_at_first(method):
        def call(path, *arguments, **options):
            refusals[method.__name__, path] += 1
            if refusals[method.__name__, path] % 4:
                raise PermissionError(13, "The process cannot access the file")
            return method(path, *arguments, **options)

        return call

    config = dict(
        env=dict(factory=lambda: Bandit(gymnasium.spaces.Discrete(99), pay=float)),
        policy=dict(type=VERSION, eval=dict(episodes=1)),
        stop=dict(env_steps=48),
        checkpoint=dict(keep=1),
        system=dict(collectors=1),
    )
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(pathlib.Path, name, locked_at_first(getattr(pathlib.Path, name)))
        assert train(config, dir="run", serial=True)["best_eval_return"] == 3
    assert {name for name, _ in refusals} == {"replace", "unlink"}
    assert not list((tmp_path / "run" / "fragments").iterdir())


def test_a_deterministic_run_gives_the_same_bits_whatever_the_timing(tmp_path):
    def run(name, seed, **options):
        config = dict(
            env=dict(factory="tests.support.envs:jittery_cartpole", manager=options.pop("manager", "inline")),
            policy=spy_policy(
                tmp_path / f"{name} batches",
                preprocess=[dict(type="normalize")],
                eval=dict(episodes=2, every_steps=200),
            ),
            stop=dict(episodes=30),
            system=dict(collectors=2, envs_per_collector=2, deterministic=True),
        )
        train(config, seed=seed, dir=name, **options)
        states = [Snapshot.read(tmp_path / name / f"{which}.safetensors").state for which in ("best", "final")]
        scores = [(row["version"], row["returns"]) for row in metrics(tmp_path / name, "eval")]
        return scores, [array.tobytes() for state in states for arrays in state.values() for array in arrays.values()]

    first = run("first", seed=1)
    assert run("again", seed=1, manager="process") == run("serial", seed=1, serial=True) == first
    assert run("other", seed=2, serial=True)[1] != first[1]
    batch = seen_batches(tmp_path / "first batches")[0]
    assert len({row.tobytes() for row in batch.observation["observation"]}) == len(batch.observation["observation"])
