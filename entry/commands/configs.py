"""Commands that work on a config."""

import sys
from typing import Annotated

from typer import Argument, Option, Typer

from muster.entry.commands.options import Changes, Config, source_of
from muster.entry.tools.new import create, create_project
from muster.entry.tools.templates import STARTS

app = Typer()


@app.command()
def new(
    name: Annotated[str, Argument(metavar="NAME", help="The file to write is NAME.py, or a project's folder NAME.")],
    algorithm: Annotated[str, Option(metavar="TYPE", help=f"One of {', '.join(STARTS)}.")] = "ppo",
    with_env: Annotated[bool, Option("--with-env", help="Include an env class to turn into your own.")] = False,
    agents: Annotated[bool, Option("--agents", help="The same, for an env of several agents.")] = False,
    project: Annotated[bool, Option("--project", help="Write a folder with an env, for `docker compose up`.")] = False,
) -> None:
    """Write a short config to start from."""
    print(create_project(name, algorithm, agents) if project else create(name, algorithm, with_env or agents, agents))


@app.command()
def check(config: Config, changes: Changes = None) -> None:
    """Try a config out, and print it with every default filled in."""
    from muster.entry.tools.check import check

    sys.exit(check(source_of(config, changes)))
