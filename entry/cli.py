"""The `muster` command."""

import atexit
import gc
import os
import signal
import sys
from typing import Annotated

import typer

from muster.core.system.errors import MusterError
from muster.core.system.processes import thread_settings
from muster.core.system.versions import muster_version
from muster.entry.commands import configs, engines, policies, training, watching, workers
from muster.entry.terminal.exits import fail

app = typer.Typer(
    help="Reinforcement learning across processes and machines, from one config dict.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (configs, training, workers, watching, policies):
    app.add_typer(commands.app)
app.add_typer(engines.app, name="submit")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"muster {muster_version()}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print Muster's version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    os.environ.update(thread_settings())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # until a role takes it over
    atexit.register(gc.freeze)  # or the exit would take a second, to walk all of torch's objects
    run_command()


def run_command() -> None:
    try:
        app(prog_name="muster")
    except MusterError as error:
        fail(str(error), error.exit_status)
