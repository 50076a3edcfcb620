"""Commands that look at a run from outside."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.commands.options import AsJson
from muster.entry.terminal.output import new_dataset, new_file

app = Typer()

Target = Annotated[str, Argument(metavar="DIR_OR_URL", help="A run folder, or a coordinator's URL.")]


@app.command()
def status(
    target: Target,
    as_json: AsJson = False,
    serve: Annotated[bool, Option("--serve", help="Serve the dashboard from the run folder, until Ctrl-C.")] = False,
) -> None:
    """Show what a run is doing."""
    from muster.entry.launch.remote import find_status
    from muster.entry.terminal.banner import watch_advice
    from muster.entry.terminal.display import print_status

    if serve and as_json:
        raise ConfigError("--serve and --json do not go together. Give one of them.")
    found, client = find_status(target)
    if as_json:
        print(found.model_dump_json(indent=2))
        return
    print_status(found)
    if serve and Path(target).expanduser().is_dir():
        from muster.entry.tools.viewer import serve_dashboard

        serve_dashboard(Path(target).expanduser())
    elif client is not None and client.token is not None:  # a coordinator serves its own
        print(watch_advice(client.url, client.token))


@app.command()
def runs(
    dir: Annotated[Path, Argument(metavar="[DIR]", help="The folder that holds the runs.")] = Path("runs"),
    as_json: AsJson = False,
) -> None:
    """List runs, with their scores and the settings in which they differ."""
    from muster.entry.terminal.display import printable
    from muster.entry.tools.runs import describe, list_runs

    rows = list_runs(dir.expanduser())
    print(json.dumps(rows, indent=2) if as_json else printable(describe(rows, dir)))


@app.command()
def key(
    dir: Annotated[Path | None, Argument(help="The run folder, unless the token is in the environment.")] = None,
) -> None:
    """Print the key that external simulators need."""
    from muster.core.http.token import read_token, simulator_key

    if (token := read_token(dir and dir.expanduser())) is None:
        raise ConfigError(f"There is no token in {dir or 'MUSTER_TOKEN_FILE'} yet. Start the run first.")
    print(simulator_key(token))


@app.command()
def stop(target: Target) -> None:
    """Checkpoint a run and end it."""
    from muster.entry.launch.remote import stop
    from muster.entry.terminal.display import printable

    print(printable(stop(target, lambda text: print(printable(text), flush=True))))


@app.command()
def episodes(
    run: Annotated[Path, Argument(metavar="RUN", help="A run folder, live or finished.")],
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write the table to a new .csv file.")] = None,
    minari: Annotated[Path | None, Option(metavar="DIR", help="Write the episodes as a new Minari dataset.")] = None,
    group: Annotated[str | None, Option(metavar="NAME", help="With several agents: only this group's.")] = None,
) -> None:
    """List the training episodes that a run has kept."""
    from muster.core.data.episodes import KeptEpisodes
    from muster.entry.terminal.display import printable
    from muster.entry.tools.episodes import report

    kept = KeptEpisodes(run.expanduser())
    with nullcontext() if csv is None else new_file(csv.expanduser(), (".csv",)) as table, new_dataset(minari) as data:
        total = report(kept, print, table, data, group)
    print(printable(total + "".join(f" Wrote {path}." for path in (csv, minari) if path)), flush=True)
    if kept.damage:
        print(f"Warning: {printable(kept.damage)}", file=sys.stderr)


@app.command()
def plot(
    dirs: Annotated[list[Path], Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    metric: Annotated[
        str | None, Option(metavar="NAME", help="From metrics.jsonl. By default eval_return, or else episode_return.")
    ] = None,
    against: Annotated[str, Option(metavar="AXIS", help="env_steps, or seconds for wall time.")] = "env_steps",
    output: Annotated[Path, Option(metavar="FILE", help="A new .png, .svg or .pdf file.")] = Path("plot.png"),
) -> None:
    """Draw a metric of several runs. Those that differ only by seed become one curve with a band."""
    require_extra("plot", "matplotlib")
    from muster.entry.terminal.display import printable
    from muster.entry.tools.comparison import compare
    from muster.entry.tools.plot import SUFFIXES, draw

    with new_file(output.expanduser(), SUFFIXES) as draft:
        comparison = compare(dirs, metric, against)
        draw(comparison.groups, draft, comparison.x_label, comparison.y_label, comparison.envs)
    print(printable("\n".join([*comparison.remarks, f"Drew {'; '.join(comparison.groups)} in {output}"])))


@app.command()
def compare(
    dirs: Annotated[list[Path], Argument(metavar="DIR...", help="Run folders, or folders of them.")],
    metric: Annotated[
        str | None, Option(metavar="NAME", help="Rank by its last value, not the final evaluation. -NAME negates it.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Tell which settings score higher, and whether there are enough seeds to say so."""
    from muster.entry.terminal.display import printable
    from muster.entry.tools.ranking import describe, rank

    ranking = rank(dirs, metric)
    print(json.dumps(ranking, indent=2) if as_json else printable(describe(ranking)))
