"""`muster submit slurm` on a real Slurm of two nodes, with its own config, key and state."""

import re
import secrets
import shutil
import time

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
from tests.support.runs import metrics, summary, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(900)]

SLURM_CONF = """
ClusterName=muster
SlurmctldHost=hub
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool-%n
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd-%n.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
SlurmdParameters=config_overrides
NodeName=hub,far CPUs=4
PartitionName=main Nodes=hub,far Default=YES MaxTime=INFINITE
"""


class Slurm:
    def __init__(self, hub, far):
        self.hub, self.far = hub, far

    def on(self, host):
        return {"hub": self.hub, "far": self.far}[host]

    def submit(self, *arguments, cwd):
        return re.search(r"Submitted job (\d+)", self.hub.muster("submit", "slurm", *arguments, cwd=cwd).finish())[1]

    def job(self, number):
        return dict(
            re.findall(r"(?m)(\w+)=((?<=Comment=).*?(?= ?$)|\S*)", self.hub.run("scontrol", "show", "job", number))
        )

    def wait_for_end(self, number):
        def look():
            time.sleep(1)  # each look costs a process
            return (job := self.job(number))["JobState"] not in ("PENDING", "RUNNING", "COMPLETING") and job

        return wait_until(look, 400, f"the end of job {number}")


@pytest.fixture(scope="module")
def slurm():
    assert shutil.which("slurmctld") and shutil.which("munged"), "install slurm-wlm and munge"
    with two_machines() as (hub, far, root):
        (root / "slurm.conf").write_text(SLURM_CONF.format(root=root))
        (root / "munge.key").touch(0o600)
        (root / "munge.key").write_bytes(secrets.token_bytes(128))
        files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
        hub.start("munged", "munged", "--foreground", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists)
        hub.env["SLURM_CONF"] = far.env["SLURM_CONF"] = str(root / "slurm.conf")
        hub.start("slurmctld", "slurmctld", "-D")
        for machine in (hub, far):
            machine.start("slurmd", "slurmd", "-D")
        wait_until(lambda: hub.run("sinfo", "--noheader", "--format=%D %t").strip() == "2 idle", 60, "two idle nodes")
        yield Slurm(hub, far)
        assert hub.packets_for_elsewhere() == far.packets_for_elsewhere() == 0


def test_cartpole_is_solved_across_crashes_and_a_requeue_before_the_time_limit(slurm, tmp_path):
    config = write_project(tmp_path / "my 'project' $HOME", slow := tmp_path / "slow")
    folder = tmp_path / '%j "run" `id`'
    comment = 'it\'s "a" #1 \\ $HOME'
    options = ["--nodes=2", "--time=3", "--partition=main", f"--sbatch=--comment={comment}", "--seed=1"]
    number = slurm.submit(config, "--dir", folder, *options, cwd=tmp_path)
    config.write_text(config.read_text() + "config.policy.gamma = 0.0\n")  # too late for this job
    assert slurm.job(number)["Comment"] == comment

    first = wait_for(folder, lambda status: status["version"] > 0 and len(hosts_of(status)) == 4, "all workers")
    hosts = hosts_of(first)
    assert sorted(hosts.values()) == ["far", "far", "hub", "hub"] and hosts["learner"] == first["host"]
    token = (folder / "token").read_text().strip()
    assert token not in slurm.hub.command_lines() + slurm.far.command_lines()
    slurm.on(hosts["collector-0"]).kill(pid_of(first, "collector-0"))
    slurm.on(first["host"]).kill(first["pid"])
    second = wait_for(
        folder, lambda status: status["pid"] != first["pid"] and len(hosts_of(status)) == 4, "both restarts"
    )
    assert pid_of(second, "collector-0") != pid_of(first, "collector-0")
    assert slurm.job(number)["Restarts"] == "0"

    paused = wait_for(folder, lambda status: status["phase"] == "ended", "the warning of the time limit")
    assert paused["stop_reason"] == "interrupted"
    slow.unlink()
    job = slurm.wait_for_end(number)

    output = (tmp_path / f"slurm-{number}.out").read_text()
    assert (job["JobState"], job["ExitCode"]) == ("COMPLETED", "0:0"), output
    assert int(job["Restarts"]) == output.count("The job is being requeued") >= 1
    assert "Reached stop.eval_return" in output
    outcome = summary(folder)
    assert outcome["best_eval_return"] >= 495 and outcome["dropped_steps"] == 0
    versions = [row["version"] for row in metrics(folder, "learn")]
    assert versions == sorted(set(versions)) and versions[0] <= paused["version"] < versions[-1]
    assert token not in output + "".join(log.read_text() for log in (folder / "logs").rglob("*.log"))


def test_scancel_checkpoints_and_a_dead_node_task_is_replaced(slurm, tmp_path):
    config = write_project(tmp_path / "project", tmp_path / "slow")
    folder = tmp_path / "run"
    arguments = [config, "--dir", folder, "--nodes=2", "--set", "checkpoint.every_seconds=3600"]
    number = slurm.submit(*arguments, cwd=tmp_path)
    module = config.with_name("pole.py")
    module.write_text(module.read_text() + "import os\nassert 'SLURM_JOB_ID' not in os.environ\n")  # too late for it
    first = wait_for(folder, lambda status: status["version"] > 0 and len(hosts_of(status)) == 4, "all workers")
    refusal = slurm.hub.muster("submit", "slurm", *arguments, "--resume", cwd=tmp_path)

    node = slurm.on(hosts_of(first)["evaluator"])
    node.kill(int(node.run("ps", "-o", "ppid=", "-p", pid_of(first, "evaluator"))))
    wait_for(folder, lambda status: pid_of(status, "learner") not in (None, pid_of(first, "learner")), "a new step")
    wait_for(folder, lambda status: status["version"] > first["version"] + 3, "more versions")
    assert "Another coordinator is running" in refusal.finish(2)

    slurm.hub.run("scancel", number)
    job = slurm.wait_for_end(number)
    assert (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")
    assert summary(folder)["stop_reason"] == "interrupted"
    assert checkpointed_version(folder) == summary(folder)["version"]


def test_a_failed_run_fails_the_job_and_is_not_requeued(slurm, tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    number = slurm.submit("broken.py", "--time=10", cwd=tmp_path)
    job = slurm.wait_for_end(number)
    assert (job["JobState"], job["ExitCode"], job["Restarts"]) == ("FAILED", "1:0", "0")
    assert "no simulator here" in (tmp_path / f"slurm-{number}.out").read_text()


def test_what_sbatch_refuses_leaves_no_run_behind(slurm, tmp_path):
    output = slurm.hub.muster("submit", "slurm", "cartpole_ppo", "--partition=nowhere", cwd=tmp_path).finish(2)
    assert "invalid partition" in output
    assert not list(tmp_path.glob("runs/*"))


def test_a_sweep_queues_each_trial_as_a_job_and_follows_those_that_a_killed_one_left(slurm, tmp_path):
    (tmp_path / "dial.py").write_text(DIAL.replace("2, None, ", "2, ").replace("final_seeds=1", "final_seeds=0"))
    arguments = ["sweep", "dial.py", "--dir=sweep", "--engine=slurm", "--parallel=2", "--sbatch=--time=9", "--resume"]
    killed = slurm.hub.muster(*arguments, cwd=tmp_path)
    wait_until(lambda: slurm.hub.run("squeue", "--noheader").count("trial-") == 2, 120, "two jobs")
    killed.process.children()[0].kill()
    slurm.hub.muster(*arguments, cwd=tmp_path).finish(seconds=600)
    trials = read_json(tmp_path / "sweep" / "sweep.json")["trials"]
    assert [trial["state"] for trial in trials] == ["complete"] * 4 + ["pruned"]
    assert [summary(tmp_path / "sweep" / f"trial-{number}")["restarts"] for number in (0, 1)] == [0, 0]
    assert not slurm.hub.run("squeue", "--noheader")
