"""`muster submit ray` on a real Ray cluster of two nodes that share no disk."""

import secrets
import signal
import sys

import pytest

from muster.core.data.folder import read_json
from tests.entry.engines.machines import (
    BROKEN,
    checkpointed_version,
    hosts_of,
    pid_of,
    two_machines,
    wait_for,
    write_project,
)
from tests.entry.sweeps.test_sweep import DIAL
from tests.support.runs import summary

pytestmark = [pytest.mark.ray, pytest.mark.timeout(1800)]

HEAD = "10.0.0.1:6379"
RAY_ENV = {
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # For a busy machine:
    "RAY_enable_worker_prestart": "0",
    "RAY_agent_register_timeout_ms": "150000",
    "RAY_worker_register_timeout_seconds": "150",
}

# Ray looks for its own address by aiming a socket at a public DNS server, even when it is told that address.
# RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 stops that, but `ray start` itself has to be told in another way.
RAY_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts.scripts import main

address = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_: address
main()
"""


def start_node(machine, disk, *options):
    machine.env |= RAY_ENV | {"HOME": str(disk), "TMPDIR": str(disk)}
    options += (f"--node-ip-address={machine.address}", "--num-cpus=2", "--object-store-memory=100000000", "--block")
    command = [sys.executable, "-u", "-c", RAY_START, machine.address, "start", *options]
    machine.start("ray", *command, until="Ray runtime started")


@pytest.fixture(scope="module")
def cluster():
    """The head, the other node, and a folder that is on the head alone."""
    with two_machines() as (hub, far, root):
        (disk := root / "disk").mkdir()
        far.run("mount", "-t", "tmpfs", "none", disk)
        # Without this file the head asks cloud metadata services where it is, even with usage statistics off.
        (disk / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        start_node(hub, disk, "--head", "--port=6379", "--include-dashboard=false", "--disable-usage-stats")
        start_node(far, disk, f"--address={HEAD}")
        yield hub, far, disk
        assert hub.packets_for_elsewhere() == 0


def test_ctrl_c_checkpoints_and_the_resumed_run_solves_cartpole_across_a_killed_node(cluster, tmp_path):
    hub, far, disk = cluster
    config = write_project(disk / "my 'project'", slow := tmp_path / "slow")
    folder = disk / "my run"
    arguments = ["submit", "ray", config, "--dir", folder, "--seed=1", "--set", "checkpoint.every_seconds=3600"]
    arguments += ["--set", "system.collectors=3"]  # one more than the head alone has room for

    driver = hub.muster(*arguments, "--address", HEAD, cwd=disk)
    first = wait_for(folder, lambda status: status["version"] > 0 and len(hosts_of(status)) == 5, "all workers")
    transports = {(worker["host"], worker["transport"]) for worker in first["workers"]}
    assert transports == {("hub", "files"), ("far", "http")}
    token = (folder / "token").read_text().strip()
    assert token not in hub.command_lines() + far.command_lines()
    hub.kill(first["pid"])
    wait_for(folder, lambda status: status["pid"] != first["pid"] and status["version"] > first["version"] + 2, "more")
    driver.process.children()[0].send_signal(signal.SIGINT)
    assert "Interrupted" in driver.finish(130)
    assert checkpointed_version(folder) == summary(folder)["version"]

    driver = hub.muster(*arguments, "--resume", cwd=disk)
    before = wait_for(folder, lambda status: status["phase"] == "running" and len(hosts_of(status)) == 5, "a resume")
    lost = {name for name, host in hosts_of(before).items() if host == "far"}
    assert lost and far.packets_for_elsewhere() == 0
    far.power_off()
    after = wait_for(
        folder, lambda status: list(hosts_of(status).values()) == ["hub"] * 4, "all that fit to be on the head"
    )
    assert lost & hosts_of(after).keys()
    hub.kill(pid_of(after, "learner"))
    slow.unlink()

    output = driver.finish(seconds=400)
    assert "Reached stop.eval_return" in output
    outcome = summary(folder)
    assert outcome["best_eval_return"] >= 495 and outcome["dropped_steps"] == 0
    logs = [log for log in [*disk.glob("ray/session_latest/logs/**/*"), *folder.glob("logs/*")] if log.is_file()]
    assert len(logs) > 10 and token not in output + "".join(log.read_text(errors="replace") for log in logs)


def test_a_failed_run_gives_its_cause_and_its_exit_status(cluster):
    hub, _, disk = cluster
    (project := disk / "broken").mkdir()
    (project / "broken.py").write_text(BROKEN)
    assert "no simulator here" in hub.muster("submit", "ray", "broken.py", cwd=project).finish(1)


def test_a_role_that_always_crashes_fails_the_run(cluster):
    hub, _, disk = cluster
    (project := disk / "crashing").mkdir()
    (project / "crashing.py").write_text(
        BROKEN.replace('raise FileNotFoundError("no simulator here")', "__import__('os')._exit(9)")
    )
    command = hub.muster("submit", "ray", "crashing.py", "--set", "policy.eval.every_steps=None", cwd=project)
    output = command.finish(1, seconds=400)
    assert "collector-0" in output and "lost its actor" in output and "Check that every node has" in output


def test_a_sweep_runs_its_trials_as_actors(cluster):
    hub, _, disk = cluster
    (project := disk / "swept").mkdir()
    (project / "dial.py").write_text(DIAL.replace("None, 5, 3, 4, 0.5", "5, 3").replace("seeds=1", "seeds=0"))
    hub.muster("sweep", "dial.py", "--dir=sweep", "--engine=ray", "--parallel=2", cwd=project).finish(seconds=600)
    assert [trial["score"] for trial in read_json(project / "sweep" / "sweep.json")["trials"]] == [2, 5, 3]
