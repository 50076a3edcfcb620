"""Envs under real roles in real processes: from a script, from a notebook, and when things go wrong."""

import os
import re
import subprocess
import sys

import psutil
from jupyter_client.manager import run_kernel

from muster.core.system.processes import is_alive
from tests.support.runs import metrics, summary, wait_for_status, wait_until
from tests.support.unreliable import lives

PROGRAM = """
import threading
import gymnasium
from muster.entry import train

with open("launches", "a") as file:
    print("launched", file=file)

class Local(gymnasium.Wrapper):
    metadata = dict()  # Gymnasium 1.0 reads it from the class

    def __init__(self):
        super().__init__(gymnasium.make("Pendulum-v1", max_episode_steps=8))
        self.lock = threading.Lock()

gymnasium.register("Local-v0", entry_point=Local)

result = train(
    dict(
        env=dict({env}, manager="process"),
        policy=dict(type="ppo", collect=dict(steps=16), eval=dict(every_steps=None)),
        stop=dict(episodes=8),
        system=dict(collectors=1, envs_per_collector=1),
    ),
    dir="run",
)
print("stopped by", result.stop_reason)
"""

ALWAYS_SPAWN = """
import multiprocessing
context = multiprocessing.get_context("spawn")
multiprocessing.get_context = lambda method=None: context
"""


def assert_trained_once(folder, output):
    assert "stopped by episodes" in output
    assert (folder / "launches").read_text() == "launched\n"
    assert metrics(folder / "run", "learn")[0]["episode_length"] == 8


def test_a_script_without_a_main_guard_trains_once_where_roles_are_spawned_as_on_windows(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(ALWAYS_SPAWN)
    (tmp_path / "script.py").write_text(PROGRAM.format(env="id='Local-v0'"))

    script = subprocess.run(
        [sys.executable, "script.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "site")},
        capture_output=True,
        text=True,
    )

    assert script.returncode == 0, script.stderr
    assert_trained_once(tmp_path, script.stdout)


def test_a_notebook_trains_an_env_that_a_cell_defines(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    shown = []

    with run_kernel(cwd=str(tmp_path)) as kernel:
        cell = PROGRAM.format(env="factory=lambda: Local()")
        reply = kernel.execute_interactive(cell, timeout=180, output_hook=shown.append)

    assert reply["content"]["status"] == "ok", reply["content"]
    assert_trained_once(tmp_path, "".join(message["content"].get("text", "") for message in shown))


def test_an_env_that_can_never_reset_fails_the_run_with_its_error_first(muster, tmp_path):
    (tmp_path / "broken.py").write_text(
        "from tests.support.envs import Counter\n"
        "class Broken(Counter):\n"
        "    def reset(self, **options):\n"
        "        open('mesh.dat')\n"
        "config = dict(env=dict(factory=Broken), policy=dict(type='ppo'))\n"
    )

    output = muster("run", "broken.py", "--dir", "run").finish(expected=1)

    assert re.search(r"\w+Error|Traceback", output)[0] == "FileNotFoundError"
    first_line = summary(tmp_path / "run")["error"].splitlines()[0]
    assert re.search(r"env \d+ \(seed \d+\) failed in a reset: FileNotFoundError.*mesh.dat", first_line)


def test_a_step_that_outlasts_the_heartbeat_limit_is_waited_for_by_name(muster, tmp_path):
    """The collector is then killed, and its envs and their children must go with it."""
    (tmp_path / "slow.py").write_text(
        "from tests.support.hosting import small_config\n"
        "from tests.support.unreliable import Flaky\n"
        f"flaky = dict(notes={str(tmp_path)!r}, faults=[None, 'hang'], has_child=True)\n"
        "config = small_config(dict(factory=Flaky, kwargs=flaky, manager='process'), env_steps=None)\n"
        "config['system']['heartbeat_timeout_seconds'] = 3\n"
    )
    command = muster("run", "slow.py", "--dir", "run")

    def has_lasted_three_limits(status):
        wait = re.match(r"collector-0 .*collect .*\(env 1 has been in a step for (\d+) s\)", status.waiting_for)
        return wait and int(wait[1]) >= 9

    stalled = wait_for_status(tmp_path / "run", has_lasted_three_limits)
    assert (stalled.restarts, stalled.env_restarts, len(stalled.workers)) == (0, 0, 2)

    psutil.Process(next(worker.pid for worker in stalled.workers if worker.role == "collector")).kill()
    wait_until(lambda: not any(is_alive(pid) for index in (0, 1) for pid in lives(tmp_path, index)[0]["pids"]))
    wait_for_status(tmp_path / "run", lambda status: status.version > stalled.version + 2)

    command.process.kill()
    wait_until(lambda: not any(is_alive(pid) for index in (0, 1) for pid in lives(tmp_path, index)[1]["pids"]))
