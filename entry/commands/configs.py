"""Commands that work on a config."""

import sys

from typer import Typer

from muster.entry.commands.options import Changes, Config, source_of

app = Typer()


@app.command()
def check(config: Config, changes: Changes = None) -> None:
    """Try a config out, and print it with every default filled in."""
    from muster.entry.check import check

    sys.exit(check(source_of(config, changes)))
