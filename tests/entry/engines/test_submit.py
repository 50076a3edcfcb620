"""What `muster submit` does before an engine is involved."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from muster.core.config.layout import Layout
from muster.core.data.folder import RunFolder
from muster.core.system.errors import ConfigError
from muster.entry.cli import run_command
from muster.entry.engines.job import Job
from muster.entry.engines.ray_needs import needs_of
from muster.entry.launch.layout import local_workers
from tests.support.projects import flip_pay, own_imports, write_files  # noqa: F401
from tests.support.runs import ROOT

HOSTILE = "a b'c\"d $(touch owned) `touch owned` %j #\\\nSETTINGS\ntouch owned"
PPO = "config = dict(env=dict(id='CartPole-v1'), policy=dict(type='ppo', collect=dict(steps=65536)))\n"

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and POSIX file names")


@pytest.fixture
def submit(monkeypatch, capsys):
    """`muster submit ARGUMENTS...` in this process. Returns its output, or its errors if it is to fail."""

    def run(*arguments, expected=0):
        monkeypatch.setattr(sys, "argv", ["muster", "submit", *map(str, arguments)])
        with pytest.raises(SystemExit) as caught:
            run_command()
        output, errors = capsys.readouterr()
        assert caught.value.code == expected, errors
        return errors if expected else output

    return run


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """A stand-in that keeps the script which it is given, at the path that this returns."""
    (tmp_path / "bin").mkdir()
    kept = tmp_path / "queued.sh"
    write_program(tmp_path / "bin" / "sbatch", f"cat > {shlex.quote(str(kept))}; echo '17;cluster'")
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=":")
    return kept


def write_program(path, commands):
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)


def directives(script):
    return [option for line in re.findall(r"(?m)^#SBATCH (.*)", script) for option in shlex.split(line)]


def settings(script):
    return json.loads(script.partition("<<'SETTINGS'\n")[2].removesuffix("SETTINGS\n"))


def test_a_dry_run_prints_the_script_alone_and_leaves_no_run(submit, tmp_path, monkeypatch):
    monkeypatch.setenv("MUSTER_TOKEN", "a-secret")
    (tmp_path / "noisy.py").write_text("print('loading')\n" + PPO)
    resources = ["--nodes=2", "--time=1-00:00", "--partition=gpu", "--gpus-per-node=a100:1", "--sbatch=--mem=16G"]
    script = submit("slurm", "noisy.py", "--dry-run", "--seed=7", "--set", "system.collectors=9", *resources)

    assert script.startswith("#!/bin/sh\n") and "a-secret" not in script
    assert {*resources[:4], "--mem=16G", "--job-name=noisy", "--cpus-per-task=6"} <= set(directives(script))
    assert (settings(script)["seed"], settings(script)["system"]["collectors"]) == (7, 9)
    assert not list(tmp_path.glob("runs/*"))


def test_collectors_are_fitted_to_the_job_and_not_to_this_machine(submit, tmp_path):
    (tmp_path / "ppo.py").write_text(PPO)
    script = submit("slurm", "ppo.py", "--dry-run", "--nodes=3", "--cpus-per-node=32")
    assert settings(script)["system"]["collectors"] == 3 * 32 - 2


@pytest.mark.parametrize(("changes", "tunes"), [([], True), (["--set=system.learner_threads=1"], False)])
def test_a_thread_count_that_is_given_turns_the_tuner_off(submit, changes, tunes):
    system = settings(submit("slurm", "cartpole_ppo", "--dry-run", *changes))["system"]
    assert (system["learner_threads"], system["tune_threads"]) == (1, tunes)


@pytest.mark.parametrize("learner_device", ["cpu", "cuda"])
@pytest.mark.parametrize("gpus", [1, 2])
def test_collectors_on_cuda_ask_ray_for_a_gpu_and_all_workers_fit(learner_device, gpus, tmp_path):
    system = dict(collectors=6, learners=gpus, learner_device=learner_device, collector_device="cuda")
    layout = Layout(name="run", stop={}, system=system, collectors=6, has_evaluator=True)
    free = [1.0] * gpus
    for worker in local_workers(layout, RunFolder(tmp_path), None):
        share = needs_of(worker, layout, gpus, runs=1).get("num_gpus", 0)
        assert bool(share) == (worker.role == "collector" or learner_device == "cuda")
        gpu = next(index for index, room in enumerate(free) if room >= share - 1e-9)
        assert worker.role == "collector" or free[gpu] == 1
        free[gpu] -= share


@posix_only
def test_names_and_paths_stay_text_when_a_shell_runs_the_script(submit, tmp_path, monkeypatch):
    (config := tmp_path / f"{HOSTILE}.py").write_text(PPO)
    write_program(python := tmp_path / "my python", 'printf "%s\\0" "$@"; cat')
    monkeypatch.setattr(sys, "executable", str(python))
    script = submit("slurm", config, "--dry-run", "--dir", HOSTILE)

    *arguments, given = subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout.split("\0")
    assert arguments[-3:-1] == [str(config), str(tmp_path / HOSTILE)]
    assert json.loads(given)["name"] == HOSTILE
    assert re.fullmatch(r"--job-name=\w+", directives(script)[0])
    assert not (tmp_path / "owned").exists()


@posix_only
def test_a_folder_that_holds_a_run_is_refused_before_anything_is_queued(submit, sbatch, tmp_path):
    shutil.copytree(ROOT / "tests/formats/cf084a0/dqn", tmp_path / "old")
    assert "already holds a run" in submit("slurm", "cartpole_ppo", "--dir=old", expected=2)
    assert "already holds a run" in submit("slurm", "cartpole_ppo", "--dir=old", "--dry-run", expected=2)
    assert "cannot be resumed" in submit("slurm", "pendulum_sac", "--dir=old", "--resume", expected=2)
    assert "learning_rate" in submit("slurm", "cartpole_ppo", "--set=policy.learn.learnig_rate=1", expected=2)
    assert not sbatch.exists()

    assert "scancel 17\n" in submit("slurm", "cartpole_ppo", "--dir=new")
    assert sbatch.read_text() == submit("slurm", "cartpole_ppo", "--dir=new", "--dry-run")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["slurm", "--nodes=0"], "--nodes"),
        (["slurm", "--dry-run", "--sbatch=mem=1G"], "no option for sbatch"),
        (["slurm", "--dry-run", "--partition=main\ntouch owned"], "no option for sbatch"),
        (["slurm", "--dry-run", "--set=env.wrappers=['gymnasium.wrappers:Autoreset']"], "only from the config file"),
        (["slurm"], "There is no sbatch here"),
        (["ray"], ".[ray]"),
        (["ray", "--address=ray://localhost:10001"], "ray job submit"),
    ],
)
def test_a_bad_flag_or_a_missing_engine_is_refused(submit, arguments, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ray", None)
    assert cause in submit(*arguments, "cartpole_ppo", expected=2)
    assert not (tmp_path / "runs").exists()


def test_the_slurm_examples_in_the_manual_make_scripts(submit, tmp_path):
    (tmp_path / "my_task.py").write_text(PPO)
    page = (ROOT / "docs" / "clusters.md").read_text("utf-8").replace("\\\n", "")
    examples = re.findall(r"(?m)^(?:\$ )?muster submit (slurm [^>\n]*)", page)
    assert examples
    for example in examples:
        assert "--requeue" in directives(submit(*shlex.split(example), "--dry-run"))


@posix_only
def test_the_shell_that_submits_does_not_change_the_job(submit, sbatch, tmp_path, monkeypatch):
    write_program(
        tmp_path / "bin" / "sbatch", 'printf "%s\\n" "$@" > arguments; env > variables; cat > script; echo 17'
    )
    kept = ["SBATCH_ACCOUNT", "SLURM_CONF"]
    dropped = ["SLURM_JOB_ID", "SLURM_CPU_BIND", "SLURM_MEM_PER_CPU", "SRUN_CPUS_PER_TASK", "SBATCH_ARRAY_INX"]
    for name in (*kept, *dropped):
        monkeypatch.setenv(name, "1")

    submit("slurm", "cartpole_ppo", "--time=30")

    arguments, variables = ((tmp_path / name).read_text().splitlines() for name in ("arguments", "variables"))
    assert arguments == ["--parsable", *directives((tmp_path / "script").read_text())]  # these beat SBATCH_* variables
    assert [name for name in (*kept, *dropped) if f"{name}=1" in variables] == kept


def job_of(script):
    """The job that the script's program makes of its arguments."""
    arguments = shlex.split(re.search(r"(?m)^exec (.*) <<", script)[1])[-4:]
    return Job.from_arguments(settings(script), *arguments)


@posix_only
def test_a_job_runs_the_code_that_was_submitted_or_says_why_not(submit, sbatch):
    path = write_files(".")
    submit("slurm", path, "--dir", "run")
    saved = submit("slurm", path, "--dir", "by-hand", "--dry-run")
    assert job_of(saved).source.code.files == job_of(sbatch.read_text()).source.code.files
    flip_pay(".")

    job = job_of(sbatch.read_text())
    with job.source.code.imported():
        assert job.experiment().settings.env.factory().step(0)[1] == 1
    assert job.source.code.origin.command[:3] == ["muster", "submit", "slurm"]
    with pytest.raises(ConfigError, match="has been edited since this job's script was written"):
        job_of(saved)
    job.source.code.model_copy(update={"files": {"task.py": b"print()"}}).save(job.code_copy)
    with pytest.raises(ConfigError, match="none of it was run"):
        job_of(sbatch.read_text())
