"""The role commands, `muster status` and `muster stop`, as processes of their own."""

import json
import re
import shlex
import signal
import sys

import psutil
import pytest

from muster.core.data.folder import RunFolder
from muster.core.system.errors import ConfigError
from muster.entry.launch.remote import find_status, stop
from tests.machines.cluster import AUTHORIZED, TOKEN, counting_config, free_port, http, plain_config, write_config
from tests.support.runs import is_running, summary, wait_for_status, wait_until

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")


def collectors(status):
    """Those that have reported steps, by name."""
    return {worker.name: worker for worker in status.workers if worker.steps_per_second}


@posix_only
def test_the_printed_commands_join_a_run_that_status_shows_and_stop_ends(muster, spy_dir, tmp_path):
    config = write_config(tmp_path / "my config.py", counting_config(spy_dir))
    coordinator = muster("coordinator", config, "--dir", "run", "--port", 0)
    wait_until(lambda: "Only this machine can reach that address" in coordinator.output)
    workers = []
    for line in re.findall(r"^  (MUSTER_TOKEN_FILE=.*)$", coordinator.output, re.MULTILINE):
        variable, _, *arguments = shlex.split(line)
        workers.append(muster(*arguments, env=dict([variable.split("=", 1)])))
    url = arguments[arguments.index("--coordinator") + 1]
    assert url.startswith("http://127.0.0.1:")
    wait_for_status(tmp_path / "run", lambda status: status.version > 2)

    table = muster("status", "run")
    as_json = muster("status", url, "--json", env={"MUSTER_TOKEN_FILE": "run/token"})
    found = json.loads(as_json.finish())["workers"]
    assert sorted((worker["role"], worker["pid"]) for worker in found) == [
        ("collector", workers[1].process.pid),
        ("learner", workers[0].process.pid),
    ]
    assert "Waiting for" in table.finish()
    assert re.search(rf"collector-\w+ +\S+ +{workers[1].process.pid} +files +2 +[\d,]+ +\d+ +0 +\w+", table.output)

    assert "--resume" in muster("stop", "run").finish()
    outcome = summary(tmp_path / "run")
    assert outcome["stop_reason"] == "interrupted"
    assert list(tmp_path.glob(f"run/checkpoints/*-v{outcome['version']}.safetensors"))
    token = (tmp_path / "run" / "token").read_text().strip()
    for command in (coordinator, *workers):
        assert token not in command.finish()
    assert find_status("run")[0].phase == "ended"
    assert "has ended already" in stop("run")


@posix_only
def test_staying_collectors_start_first_outlast_a_crash_and_serve_one_run_after_another(muster, cluster, spy_dir):
    port, status_port = free_port(), free_port()
    url = f"http://127.0.0.1:{port}"
    farm = muster("collector", "--coordinator", url, "--processes", 2, "--envs", 3, "--stay")
    learner = muster("learner", "--coordinator", url, "--stay", "--status-port", status_port)
    wait_until(lambda: farm.output.count("Waiting for the coordinator") >= 2 and "Waiting for the" in learner.output)

    def learner_status():
        return http("GET", f"http://127.0.0.1:{status_port}/status", headers=AUTHORIZED).json()

    assert http("GET", f"http://127.0.0.1:{status_port}/healthz").status_code == 200
    assert http("GET", f"http://127.0.0.1:{status_port}/status").status_code == 401
    assert learner_status()["run"] is None

    first = cluster.serve(plain_config(), "first", port=port)
    status = first.wait_for(lambda status: len(collectors(status)) == 2)
    assert [worker.envs for worker in collectors(status).values()] == [3, 3]
    assert (learner_status()["role"], learner_status()["run"]) == ("learner", status.run)

    victim, _ = collectors(status).values()
    psutil.Process(victim.pid).kill()
    first.wait_for(lambda status: collectors(status).get(victim.name, victim).pid != victim.pid)
    assert first.stop().restarts == 1
    wait_until(lambda: learner_status()["activity"] == "waiting for the next run")

    needs_code = cluster.serve(counting_config(spy_dir), "second", port=port)
    needs_code.wait_for(lambda status: sum("--config FILE" in notice.text for notice in status.notices) == 3)
    needs_code.stop()

    third = cluster.serve(plain_config(env=dict(id="Pendulum-v1")), "third", port=port)
    third.wait_for(lambda status: len(collectors(status)) == 2)
    family = farm.family()
    farm.process.terminate()
    farm.finish(128 + signal.SIGTERM)
    assert not any(map(is_running, family))
    assert [worker.role for worker in third.coordinator.status().workers] == ["learner"]

    assert third.stop().restarts == 0
    wait_until(lambda: learner_status()["activity"] == "waiting for the next run")
    learner.process.terminate()
    assert TOKEN not in learner.finish(128 + signal.SIGTERM) + farm.output


def test_collectors_are_dismissed_together_and_one_without_a_coordinator_gives_up(muster, cluster):
    run = cluster.serve(plain_config())
    nowhere = f"http://127.0.0.1:{free_port()}"
    farm = muster("collector", "--coordinator", run.url, "--processes", 2)
    lonely = muster("collector", "--coordinator", nowhere, "--processes", 2, "--wait-seconds", 1)
    run.wait_for(lambda status: len(status.workers) == 2)
    family = farm.family()

    run.stop()

    assert farm.finish().count("has ended") == 2
    assert not any(map(is_running, family))
    assert f"Error: No coordinator answered at {nowhere}" in lonely.finish(1)


def test_two_runs_at_once_share_neither_port_nor_folder(muster, tmp_path):
    config = write_config(tmp_path / "twin.py", plain_config(system=dict(collectors=1, envs_per_collector=2)))
    proxy = {"http_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": "", "NO_PROXY": ""}
    commands = [muster("run", config, env=proxy) for _ in range(2)]
    wait_until(lambda: len(list(tmp_path.glob("runs/twin-*/status.json"))) == 2)
    folders = list(tmp_path.glob("runs/*"))

    statuses = [wait_for_status(folder, lambda status: status.version > 2) for folder in folders]

    assert [len(status.workers) for status in statuses] == [2, 2]
    assert len({json.loads(RunFolder(folder).address.read_text())["url"] for folder in folders}) == 2
    for folder in folders:
        stop(str(folder))
    for command in commands:
        assert "Interrupted after" in command.finish()


@pytest.mark.parametrize(("target", "message"), [("missing", "neither a run folder nor"), (".", "holds no run")])
def test_status_of_what_is_no_run_is_explained(target, message):
    with pytest.raises(ConfigError, match=message):
        find_status(target)
