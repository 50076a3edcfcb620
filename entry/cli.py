"""The `muster` command. Each command imports what it needs, so that the quick ones never wait for torch."""

import json
import logging
import os
import secrets
import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer
from typer import Argument, Option

from muster.core.errors import MusterError
from muster.core.processes import thread_settings

if TYPE_CHECKING:
    from muster.core.config import ConfigSource
    from muster.core.status import Summary

app = typer.Typer(
    help="Reinforcement learning across processes and machines, from one config dict.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Config = Annotated[str, Argument(metavar="CONFIG", help="A config file, or a bundled config's name.")]
Seed = Annotated[int | None, Option(help="Replaces the config's seed.")]
Dir = Annotated[Path | None, Option(help="The run folder. By default a new one under runs/.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Changes one setting. Repeatable.")]
Resume = Annotated[bool, Option("--resume", help="Continue --dir, or the newest unfinished run of this config.")]
Host = Annotated[str, Option(help="The address to listen on. 0.0.0.0 lets other machines join.")]
Port = Annotated[int, Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")]
Url = Annotated[str, Option("--coordinator", metavar="URL", help="The coordinator's URL.")]
SeenDir = Annotated[Path | None, Option(help="Where this machine sees the run folder, if at another path.")]
Code = Annotated[str | None, Option(metavar="FILE", help="Your config file. It supplies code only.")]
Stay = Annotated[bool, Option("--stay", help="When a run ends, wait for the next one.")]
Wait = Annotated[float, Option(min=0, help="Exit once the coordinator is out of reach for this long.")]
Essential = Annotated[bool, Option("--essential", help="Fail the run if this worker cannot be set up.")]
StatusPort = Annotated[int, Option(min=0, max=65535, help="The loopback port for /healthz and /status.")]
Target = Annotated[str, Argument(metavar="DIR_OR_URL", help="A run folder, or a coordinator's URL.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON.")]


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
) -> None:
    """Train with a whole cluster on this machine."""
    from muster.entry.display import Display
    from muster.entry.launch import launch
    from muster.entry.request import Request

    with Display() as display:
        summary = launch(Request(_source(config, changes, seed), dir, resume, host, port), display, serial=serial)
    _exit_with(summary)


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
    from muster.entry.display import Display
    from muster.entry.request import Request
    from muster.entry.roles import run_coordinator

    with Display() as display:
        summary = run_coordinator(Request(_source(config, changes, seed), dir, resume, host, port), display)
    _exit_with(summary)


@app.command()
def learner(
    url: Url,
    dir: SeenDir = None,
    config: Code = None,
    device: Annotated[str | None, Option(help="Replaces system.learner_device.")] = None,
    stay: Stay = False,
    wait_seconds: Wait = 300,
    status_port: StatusPort = 0,
    essential: Essential = False,
) -> None:
    """Run a learner."""
    from muster.core.daemon import Contact
    from muster.core.worker import WorkerOptions
    from muster.entry.roles import run_worker

    options = WorkerOptions("learner", _name("learner"), dir and dir.resolve(), _code(config), essential=essential)
    sys.exit(run_worker(Contact(url, wait_seconds, stay, status_port), options, device))


@app.command()
def collector(
    url: Url,
    dir: SeenDir = None,
    config: Code = None,
    envs: Annotated[int | None, Option(min=1, max=65536, help="Envs in each process, if not the config's.")] = None,
    processes: Annotated[int, Option(min=1, max=4096, help="Collector processes to start.")] = 1,
    eval_only: Annotated[bool, Option("--eval-only", help="Take evaluations, and nothing else.")] = False,
    stay: Stay = False,
    wait_seconds: Wait = 300,
    status_port: StatusPort = 0,
    essential: Essential = False,
) -> None:
    """Run collectors."""
    from muster.core.daemon import Contact
    from muster.core.worker import WorkerOptions
    from muster.entry.collectors import run_collectors
    from muster.entry.roles import run_worker

    name = _name("evaluator" if eval_only else "collector")
    options = WorkerOptions("collector", name, dir and dir.resolve(), _code(config), envs, eval_only, essential)
    contact = Contact(url, wait_seconds, stay, status_port)
    sys.exit(run_worker(contact, options) if processes == 1 else run_collectors(contact, options, processes))


@app.command()
def check(config: Config, changes: Changes = None) -> None:
    """Try a config out, and print it with every default filled in."""
    from muster.entry.check import check

    sys.exit(check(_source(config, changes)))


@app.command("eval")
def evaluate(
    policy: Annotated[Path, Argument(metavar="POLICY_OR_DIR", help="A snapshot, or a run folder for its best.")],
    config: Code = None,
    episodes: Annotated[int, Option(min=1, max=1_000_000)] = 10,
    seed: Annotated[int, Option(min=0, max=2**30, help="The first episode's seed. The others count up.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Score a policy."""
    from muster.entry.evaluate import evaluate

    logging.basicConfig(format="%(message)s")
    logging.getLogger("muster").setLevel(logging.INFO)
    result = evaluate(policy.expanduser(), _code(config), episodes, seed)
    words = f"Mean return {result['mean_return']:.2f} (deviation {result['std_return']:.2f}) over {episodes} episodes."
    print(json.dumps(result) if as_json else words)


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


def _source(config: str, changes: list[str] | None = None, seed: int | None = None) -> "ConfigSource":
    from muster.core.config import ConfigSource, parse_change

    seeded = {} if seed is None else {"seed": seed}
    return ConfigSource.of(config).changed(dict(map(parse_change, changes or [])) | seeded)


def _code(config: str | None) -> "ConfigSource | None":
    return None if config is None else _source(config)


def _name(role: str) -> str:
    return f"{role}-{secrets.token_hex(3)}"


def _exit_with(summary: "Summary") -> NoReturn:
    if summary.error is not None:
        _fail(summary.error, summary.exit_status)
    sys.exit(summary.exit_status)


def _fail(cause: str, exit_status: int) -> NoReturn:
    from muster.entry.display import printable

    print(f"Error: {printable(cause)}", file=sys.stderr)
    sys.exit(exit_status)


def main() -> None:
    os.environ.update(thread_settings())
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # until a role takes it over
    run_command()


def run_command() -> None:
    try:
        app(prog_name="muster")
    except MusterError as error:
        _fail(str(error), error.exit_status)
