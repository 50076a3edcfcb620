"""Commands that start a run."""

import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.commands.options import Changes, Config, Dir, Host, Port, Resume, Seed, source_of
from muster.entry.terminal.exits import exit_with

app = Typer()


@app.command()
def run(
    config: Config,
    seed: Seed = None,
    dir: Dir = None,
    changes: Changes = None,
    resume: Resume = False,
    host: Host = "127.0.0.1",
    port: Port = 0,
    serial: Annotated[bool, Option("--serial", help="Run every role in this one process, for a debugger.")] = False,
    seeds: Annotated[str | None, Option(metavar="0,1,2", help="Train each in turn, in DIR/seed-N.")] = None,
) -> None:
    """Train with a whole cluster on this machine."""
    from muster.entry.launch.local import start_run
    from muster.entry.launch.request import Request
    from muster.entry.launch.seeds import parse_seeds, run_seeds
    from muster.entry.terminal.display import Display

    request = Request(source_of(config, changes, seed), dir, resume, host, port)
    if seeds is not None:
        if "seed" in request.source.changes:
            raise ConfigError("Give either one seed or --seeds, not both.")
        exit_with(run_seeds(request, parse_seeds(seeds), serial=serial))
    exit_with(start_run(request, Display(), serial=serial).wait())


@app.command()
def sweep(
    config: Config,
    seed: Seed = None,
    dir: Annotated[Path | None, Option(help="The sweep's folder. By default a new one under runs/.")] = None,
    changes: Changes = None,
    resume: Annotated[
        bool, Option("--resume", help="Continue --dir, or this config's newest unfinished sweep.")
    ] = False,
    trials: Annotated[int | None, Option(help="Replaces sweep.trials.")] = None,
    parallel: Annotated[int, Option(help="Trials at a time. Here they share the cores out.")] = 1,
    engine: Annotated[str | None, Option(metavar="slurm|ray", help="Submit each trial to a scheduler.")] = None,
    sbatch: Annotated[list[str] | None, Option(metavar="OPTION", help="As in --sbatch=--mem=16G. Repeatable.")] = None,
    address: Annotated[str, Option(metavar="HOST:PORT", envvar="RAY_ADDRESS", help="Ray's head.")] = "auto",
) -> None:
    """Search the config's sweep.space for the best settings."""
    require_extra("sweep", "optuna")
    from muster.entry.launch.request import Request
    from muster.entry.sweeps.launchers import Placement
    from muster.entry.sweeps.search import Interrupted, run_sweep
    from muster.entry.terminal.display import Display

    source = source_of(config, changes, seed).changed({} if trials is None else {"sweep.trials": trials})
    display = Display()
    try:
        run_sweep(Request(source, dir, resume), Placement(parallel, engine, sbatch or (), address), display)
    except Interrupted as signalled:
        display.say("Interrupted. To continue, run the same command with --resume.")
        sys.exit(signalled.exit_status)


@app.command()
def coordinator(
    config: Config,
    seed: Seed = None,
    dir: Dir = None,
    changes: Changes = None,
    resume: Resume = False,
    host: Host = "127.0.0.1",
    port: Port = 7470,
) -> None:
    """Run the coordinator alone. Workers join it."""
    from muster.entry.launch.request import Request
    from muster.entry.launch.roles import run_coordinator
    from muster.entry.terminal.display import Display

    with closing(Display()) as display:
        summary = run_coordinator(Request(source_of(config, changes, seed), dir, resume, host, port), display)
    exit_with(summary)
