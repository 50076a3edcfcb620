"""The `muster` command."""

import atexit
import gc
import os
import signal
import sys

import typer

from muster.core.system.errors import MusterError
from muster.core.system.processes import thread_settings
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
