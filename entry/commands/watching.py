"""Commands that look at a run from outside."""

from typing import Annotated

from typer import Argument, Typer

from muster.entry.commands.options import AsJson

app = Typer()

Target = Annotated[str, Argument(metavar="DIR_OR_URL", help="A run folder, or a coordinator's URL.")]


@app.command()
def status(target: Target, as_json: AsJson = False) -> None:
    """Show what a run is doing."""
    from muster.entry.display import print_status
    from muster.entry.remote import find_status

    found, client = find_status(target)
    if as_json:
        print(found.model_dump_json(indent=2))
    else:
        print_status(found, is_live=client is not None)


@app.command()
def stop(target: Target) -> None:
    """Checkpoint a run and end it."""
    from muster.entry.display import printable
    from muster.entry.remote import stop

    print(printable(stop(target)))
