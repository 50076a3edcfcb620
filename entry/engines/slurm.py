"""`muster submit slurm`: writes a job's batch script, and queues it."""

import json
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from muster.core.config.code import differences, restore_code, strip_code
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError
from muster.core.system.processes import RUN_MODULE, thread_settings
from muster.entry.engines.job import Job
from muster.entry.launch.request import Request
from muster.entry.terminal.display import Display

ERROR_FILE = "slurm-error.json"
"""A file in the run folder, with the `ExitReport` of a job that failed before it could write a summary."""

_WARNING_SECONDS = 60
"""How long before its time limit a job is signalled: enough for the collectors' reports and a checkpoint."""
_ASSUMED_CPUS_PER_NODE = 4
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_IGNORED_VARIABLES = ("SLURM_", "SRUN_", "SBATCH_ARRAY", "SQUEUE_", "SCANCEL_")


class SlurmError(ConfigError):
    """A job cannot be handed to Slurm, or one of Slurm's commands has failed."""


@dataclass(frozen=True)
class Resources:
    nodes: int = 1
    cpus_per_node: int | None = None
    gpus_per_node: str | None = None
    partition: str | None = None
    time: str | None = None
    extra: Sequence[str] = ()
    """Further options of sbatch."""

    def __post_init__(self) -> None:
        for option in self.options:
            if not option.startswith("-") or not option.isprintable():
                raise ConfigError(f"{option!r} is no option for sbatch. Give one line, as in --sbatch=--mem=16G.")

    @property
    def options(self) -> list[str]:
        named = {"gpus-per-node": self.gpus_per_node, "partition": self.partition, "time": self.time}
        return [*(f"--{name}={value}" for name, value in named.items() if value is not None), *self.extra]

    @property
    def cluster_options(self) -> list[str]:
        """The option by which squeue and scancel look where sbatch sends the job, if that is to other clusters."""
        clusters = os.environ.get("SBATCH_CLUSTERS")
        for option in self.extra:
            if named := re.fullmatch(r"(?:--clusters?[= ]|-M)\s*(.+)", option):
                clusters = named[1]
        return [f"--clusters={clusters}"] if clusters else []


def require_slurm() -> None:
    if shutil.which("sbatch") is None:
        raise ConfigError("There is no sbatch here. Submit from a Slurm login node, or see the script with --dry-run.")


def submit(request: Request, resources: Resources, display: Display, *, dry_run: bool) -> str:
    """Queue a run, and return advice on how to follow its job. A dry run returns the batch script instead."""
    if not dry_run:
        require_slurm()
    request, config = request.pin(display)
    _refuse_changed_code(request.source)
    cores = resources.nodes * (resources.cpus_per_node or _ASSUMED_CPUS_PER_NODE) - 1  # one is the coordinator's
    job = Job.of(request, request.parse(config), cores)
    number = None
    try:
        if not dry_run or job.folder.journal.exists():  # the check would make a folder that is not there
            job.check_folder(resume=request.resume)
        if dry_run:
            return script(job, resources)
        job.save_code()
        number, cluster = _queue(job, resources)
    finally:
        if number is None and request.dir is None and not job.folder.config.exists():
            shutil.rmtree(job.folder.path)  # it was made a moment ago, to reserve its name
    system, folder = job.layout.system, shlex.quote(str(job.folder.path))
    where = f"--clusters={shlex.quote(cluster)} " if cluster and resources.cluster_options else ""
    return (
        f"Submitted job {number}: learners {system.learners}, collectors {job.layout.collectors}, "
        f"nodes {resources.nodes}, CPUs per node {_cpus_per_node(job, resources)}.\n"
        f"  In the queue:  squeue {where}--job {number}\n"
        f"  Once it runs:  muster status {folder}\n"
        f"  Its output:    slurm-{number}.out\n"
        f"  To stop it:    scancel {where}{number}"
    )


def ask(*command: str) -> str:
    """Run one of Slurm's commands, and return what it prints."""
    answer = subprocess.run(command, capture_output=True, encoding="utf-8", env=_environment())
    if answer.returncode:
        raise SlurmError(f"{command[0]} failed: {answer.stderr.strip()}")
    return answer.stdout.strip()


def _refuse_changed_code(source: ConfigSource) -> None:
    """Refuse code that the config file does not hold itself, as a job takes all its code from there."""
    advice = "A Slurm job takes code only from the config file, and not from --set or a sweep's choices."
    wanted, in_file = strip_code(source.load().config), ConfigSource(source.path, code=source.code).load().config
    try:
        changed = differences(wanted, strip_code(restore_code(wanted, in_file)))
    except ConfigError as error:
        raise SlurmError(f"{advice} {error}") from None
    if changed:
        raise SlurmError(f"{advice} Put {', '.join(changed)} in the file.")


def _options(job: Job, resources: Resources) -> list[str]:
    name = re.sub(r"[^\w-]+", "_", job.layout.name)
    return [
        f"--job-name={name}",
        f"--nodes={resources.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={_cpus_per_node(job, resources)}",
        f"--signal=B:USR1@{_WARNING_SECONDS}",
        "--requeue",
        "--open-mode=append",
        *resources.options,
    ]


def script(job: Job, resources: Resources) -> str:
    program = [sys.executable, "-c", RUN_MODULE, "muster.entry.engines.slurm_batch"]
    command = [*program, *job.arguments]
    lines = [
        "#!/bin/sh",
        # Unlike a shell, sbatch takes a backslash as an escape between single quotes too.
        *("#SBATCH " + shlex.quote(option.replace("\\", "\\\\")) for option in _options(job, resources)),
        "",
        shlex.join(["export", *map("=".join, thread_settings().items())]),
        "",
        "# This starts the coordinator here, and the workers on every node through srun.",
        "# On USR1 it checkpoints the run and requeues the job.",
        "# The config file supplies code only, as it was when it had this hash. The values are those below.",
        f"exec {shlex.join(command)} <<'SETTINGS'",
        json.dumps(job.config, indent=2),
        "SETTINGS",
    ]
    return "\n".join(lines)


def _cpus_per_node(job: Job, resources: Resources) -> int:
    """Return the CPUs per node: by default one for each collector and learner thread, and one for the other roles."""
    system = job.layout.system
    wanted = job.layout.collectors + system.learners * system.learner_threads + 1
    return resources.cpus_per_node or max(math.ceil(wanted / resources.nodes), system.learner_threads)


def _queue(job: Job, resources: Resources) -> tuple[str, str]:
    """Queue the job, and return its number and its cluster, if any. sbatch's errors go straight to the terminal."""
    command = ["sbatch", "--parsable", *_options(job, resources)]  # SBATCH_* variables beat the script, but not these
    text = script(job, resources) + "\n"
    answer = subprocess.run(command, input=text, stdout=subprocess.PIPE, encoding="utf-8", env=_environment())
    if answer.returncode:
        raise SlurmError("sbatch refused the job, for the reason above. --dry-run prints the script.")
    number, _, cluster = answer.stdout.strip().partition(";")
    return number, cluster


def _environment() -> dict[str, str]:
    """Return the environment for Slurm's commands, without the variables that would change what they do.

    Those of an enclosing job would become options of the new job's srun. A job array's members would all want one run
    folder. And the user's filters for squeue and scancel would hide a live job.
    """
    return {
        name: value
        for name, value in os.environ.items()
        if name in _CLUSTER_VARIABLES or not name.startswith(_IGNORED_VARIABLES)
    }
