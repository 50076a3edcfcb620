"""Commands that add workers to a run."""

import secrets
import sys
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from muster.core.system.errors import ConfigError
from muster.entry.commands.options import Code

app = Typer()

Url = Annotated[str, Option("--coordinator", metavar="URL", help="The coordinator's URL.")]
SeenDir = Annotated[Path | None, Option(help="Where this machine sees the run folder, if at another path.")]
Hash = Annotated[
    str | None, Option("--code", metavar="HASH", help="Fetch the config's folder, and run it if it has this SHA-256.")
]
Stay = Annotated[bool, Option("--stay", help="When a run ends, wait for the next one.")]
Wait = Annotated[float, Option(min=0, help="Exit once the coordinator is out of reach for this long.")]
Essential = Annotated[bool, Option("--essential", help="Fail the run if this worker cannot be set up.")]
StatusPort = Annotated[int, Option(min=0, max=65535, help="The loopback port for /healthz and /status.")]


@app.command()
def learner(
    url: Url,
    dir: SeenDir = None,
    config: Code = None,
    code: Hash = None,
    device: Annotated[str | None, Option(help="Replaces system.learner_device.")] = None,
    stay: Stay = False,
    wait_seconds: Wait = 300,
    status_port: StatusPort = 0,
    essential: Essential = False,
) -> None:
    """Run a learner."""
    from muster.entry.launch.roles import run_worker
    from muster.entry.launch.sharing import worker_source
    from muster.worker.daemon import Contact
    from muster.worker.worker import WorkerOptions

    contact, folder = Contact(url, wait_seconds, stay, status_port), dir and dir.resolve()
    with worker_source(config, code, contact, folder) as source:
        options = WorkerOptions("learner", _name("learner"), folder, source, essential=essential)
        sys.exit(run_worker(contact, options, device))


@app.command()
def collector(
    url: Url,
    dir: SeenDir = None,
    config: Code = None,
    code: Hash = None,
    envs: Annotated[int | None, Option(min=1, max=65536, help="Envs in each process, if not the config's.")] = None,
    processes: Annotated[int, Option(min=1, max=4096, help="Collector processes to start.")] = 1,
    eval_only: Annotated[bool, Option("--eval-only", help="Take evaluations, and nothing else.")] = False,
    listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="For external simulators, if not the config's.")
    ] = None,
    stay: Stay = False,
    wait_seconds: Wait = 300,
    status_port: StatusPort = 0,
    essential: Essential = False,
) -> None:
    """Run collectors."""
    from muster.entry.launch.collectors import run_collectors
    from muster.entry.launch.roles import run_worker
    from muster.entry.launch.sharing import worker_source
    from muster.worker.daemon import Contact
    from muster.worker.worker import WorkerOptions

    host, _, port = (listen or "").rpartition(":")
    if listen is not None and not (host and port.isdecimal() and processes == 1):
        raise ConfigError("--listen takes HOST:PORT, as in 0.0.0.0:7480, and is for one process.")
    address = (host.strip("[]"), int(port)) if listen else None
    name = _name("evaluator" if eval_only else "collector")
    contact, folder = Contact(url, wait_seconds, stay, status_port), dir and dir.resolve()
    with worker_source(config, code, contact, folder) as source:
        options = WorkerOptions("collector", name, folder, source, envs, eval_only, essential, address)
        sys.exit(run_worker(contact, options) if processes == 1 else run_collectors(contact, options, processes))


def _name(role: str) -> str:
    return f"{role}-{secrets.token_hex(3)}"
