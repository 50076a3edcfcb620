"""A sweep follows its jobs through Slurm's commands. Stand-ins act as Slurm's manual says that those do."""

import sys
from pathlib import Path

import pytest

from muster.core.config.source import ConfigSource
from muster.core.data.folder import write_json
from muster.entry.engines import slurm_queue
from muster.entry.engines.slurm import ERROR_FILE, Resources
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.request import Request
from muster.entry.terminal.display import Display
from tests.entry.engines.test_submit import write_program

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell")

# The job is in a hidden partition of the cluster `far`.
MATCHES = """
[ -z "$SQUEUE_PARTITION$SCANCEL_PARTITION" ] || exit 0
case "$*" in *"--user=$(id -un) --clusters=far"*) ;; *) exit 0;; esac
"""
PROGRAMS = dict(
    sbatch="cat > job; echo >> submissions; echo '17;far'",
    squeue=MATCHES + 'echo "CLUSTER: far"; case "$*" in *--all*) [ ! -e job ] || echo 17;; esac',
    scancel=MATCHES + "rm job",
)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    for name, commands in PROGRAMS.items():
        write_program(tmp_path / name, commands)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name in ("SQUEUE_PARTITION", "SCANCEL_PARTITION", "LOGNAME"):
        monkeypatch.setenv(name, "other")
    monkeypatch.setattr(slurm_queue, "_QUEUE_SECONDS", 0)
    request = Request(ConfigSource.of("cartpole_ppo"), tmp_path / "trial-0", resume=True)
    return lambda *options: slurm_queue.QueuedRoles(request, Resources(extra=options), Display(quiet=True))


@pytest.mark.parametrize("options", [["--clusters=far"], ["-Mfar"], []])
def test_a_live_job_is_found_and_its_loss_is_the_machines_fault(follow, options, monkeypatch):
    monkeypatch.setenv("SBATCH_CLUSTERS", "near" if options else "far")
    follow(*options)
    roles = follow(*options)
    assert roles.exit_reports(0) == {} and Path("submissions").read_text() == "\n"
    roles.stop(None)
    assert roles.exit_reports(0)[COORDINATOR].is_machine_fault


def test_a_job_whose_settings_were_refused_is_no_fault_of_the_machine(follow):
    roles, refusal = follow("-Mfar"), ExitReport(2, "The batch is too large.")
    write_json(roles.folder.path / ERROR_FILE, refusal._asdict())
    roles.stop(None)
    assert roles.exit_reports(0) == {COORDINATOR: refusal}
