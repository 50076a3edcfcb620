"""Commands that start a run."""

from typing import Annotated

from typer import Option, Typer

from muster.core.system.errors import ConfigError
from muster.entry.commands.options import Changes, Config, Dir, Host, Port, Resume, Seed, exit_with, source_of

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
    from muster.entry.terminal.display import Display
    from muster.entry.launch.local import launch
    from muster.entry.launch.request import Request
    from muster.entry.launch.seeds import parse_seeds, run_seeds

    request = Request(source_of(config, changes, seed), dir, resume, host, port)
    if seeds is not None:
        if "seed" in request.source.changes:
            raise ConfigError("Give either one seed or --seeds, not both.")
        exit_with(run_seeds(request, parse_seeds(seeds), serial=serial))
    with Display() as display:
        summary = launch(request, display, serial=serial)
    exit_with(summary)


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
    from muster.entry.terminal.display import Display
    from muster.entry.launch.request import Request
    from muster.entry.launch.roles import run_coordinator

    with Display() as display:
        summary = run_coordinator(Request(source_of(config, changes, seed), dir, resume, host, port), display)
    exit_with(summary)
