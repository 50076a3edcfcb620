"""Commands that hand a run to a scheduler."""

from typer import Typer

app = Typer(help="Train on a cluster that has a scheduler.", no_args_is_help=True)
