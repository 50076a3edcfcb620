"""Commands that hand a run to a scheduler."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

from typer import Option, Typer

from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.commands.options import Changes, Config, Dir, Resume, Seed, source_of
from muster.entry.terminal.exits import exit_with

app = Typer(help="Train on a cluster that has a scheduler.", no_args_is_help=True)


@app.command()
def slurm(
    config: Config,
    seed: Seed = None,
    dir: Dir = None,
    changes: Changes = None,
    resume: Resume = False,
    partition: Annotated[str | None, Option(metavar="NAME", help="The partition.")] = None,
    nodes: Annotated[int, Option(min=1, max=4096, help="The workers are dealt out over this many nodes.")] = 1,
    cpus_per_node: Annotated[int | None, Option(min=1, help="By default, enough for the workers.")] = None,
    gpus_per_node: Annotated[str | None, Option(metavar="[TYPE:]N", help="For system.learner_device.")] = None,
    time: Annotated[str | None, Option(metavar="LIMIT", help="As for sbatch. The job requeues before it.")] = None,
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="As in --sbatch=--mem=16G. Repeatable.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the batch script, and queue nothing.")] = False,
) -> None:
    """Queue a run as one Slurm job."""
    from muster.entry.engines.slurm import Resources, submit
    from muster.entry.launch.request import Request
    from muster.entry.terminal.display import Display, printable

    resources = Resources(nodes, cpus_per_node, gpus_per_node, partition, time, sbatch or ())
    request = Request(source_of(config, changes, seed), dir, resume)
    with redirect_stdout(sys.stderr):  # a config may print, and the script has to start with its first line
        text = submit(request, resources, Display(quiet=True), dry_run=dry_run)
    print(text if dry_run else printable(text))


@app.command()
def ray(
    config: Config,
    seed: Seed = None,
    dir: Dir = None,
    changes: Changes = None,
    resume: Resume = False,
    address: Annotated[
        str, Option(metavar="HOST:PORT", envvar="RAY_ADDRESS", help="Ray's head. auto is this node's cluster.")
    ] = "auto",
) -> None:
    """Train on a Ray cluster, from one of its nodes."""
    if "://" in address or address == "local":
        raise ConfigError(
            f"{address} is not a Ray head's HOST:PORT. The run folder has to be on one of the cluster's nodes, so "
            "run this there, or through `ray job submit --working-dir . -- muster submit ray CONFIG`."
        )
    require_extra("ray", "ray")
    from muster.entry.engines.ray_driver import submit
    from muster.entry.launch.request import Request
    from muster.entry.terminal.display import Display

    exit_with(submit(Request(source_of(config, changes, seed), dir, resume), address, Display()))
