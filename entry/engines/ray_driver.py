"""`muster submit ray`: joins a Ray cluster, and stays for as long as the run's actors do."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from muster.core.config.bundle import Bundle
from muster.core.config.packing import pack_folder
from muster.core.config.source import ConfigSource
from muster.core.http.server import listen, url_of
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError
from muster.entry.engines.job import Job
from muster.entry.engines.ray_actors import Actors
from muster.entry.launch.request import Request
from muster.entry.launch.run import Run
from muster.entry.terminal.display import Display
from muster.policy.runtime.experiment import Experiment


def submit(request: Request, address: str, display: Display) -> Summary:
    request, config = request.pin(display)
    experiment, bundle = request.parse(config), bundle_of(request.source, display)
    with connection(address, display):
        return start(request, experiment, bundle, display).wait()


def bundle_of(source: ConfigSource, display: Display) -> Bundle:
    bundle, notices = pack_folder(source.own_code)
    for notice in notices:
        display.say(notice)
    return bundle


def start(request: Request, experiment: Experiment, bundle: Bundle, display: Display, *, among: int = 1) -> Run:
    """Start one run, where `among` runs share the cluster's CPUs and GPUs."""
    cpus = int(ray.cluster_resources().get("CPU", 0))
    job = Job.of(request, experiment, cpus // among)
    job.check_folder(resume=request.resume)
    if (collectors := job.layout.collectors) > cpus:
        display.say(f"Ray has {cpus} CPUs for {collectors} collectors. The rest start when it has more.")
    host = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call, unused-ignore]
    with listen(host, 0) as free:
        port, url = free.getsockname()[1], url_of(free)
    return Run(Actors(job, bundle, host, port, url, display, among), display)


@contextmanager
def connection(address: str, display: Display) -> Iterator[None]:
    display.announce(f"Connecting to the Ray cluster at {address}.")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.WARNING)
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"Cannot join the Ray cluster at {address}: {error}\n"
            "Run this on one of its nodes, and give the head's HOST:PORT as --address."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
