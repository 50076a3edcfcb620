"""Starts a sweep's runs: on this machine, or through Slurm or Ray."""

import queue
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial

from muster.coordinator.records.journal import Journal
from muster.core.config.settings import SystemSettings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.system.errors import ConfigError, MachineFault, MusterError
from muster.core.system.extras import require_extra
from muster.entry.engines.slurm import Resources, require_slurm
from muster.entry.engines.slurm_queue import QueuedRoles
from muster.entry.launch.local import LocalRoles, Supervisor
from muster.entry.launch.request import Request
from muster.entry.launch.run import Run
from muster.entry.terminal.display import Display
from muster.policy.runtime.cores import available_cores, fit_to_cores

Launcher = Callable[[Request], Run]

_RELEASE_SECONDS = 60


@dataclass(frozen=True)
class Placement:
    parallel: int = 1
    engine: str | None = None
    sbatch: Sequence[str] = ()
    address: str = "auto"

    def __post_init__(self) -> None:
        if not (isinstance(self.parallel, int) and 1 <= self.parallel <= 256):
            raise ConfigError(f"--parallel must be a whole number from 1 to 256, not {self.parallel!r}.")
        if self.engine not in (None, "slurm", "ray"):
            raise ConfigError(f"--engine is slurm or ray, not {self.engine!r}.")
        if self.sbatch and self.engine != "slurm":
            raise ConfigError("--sbatch needs --engine slurm.")


@contextmanager
def launcher(placement: Placement, source: ConfigSource, display: Display) -> Iterator[Launcher]:
    """Yield a function that starts a run. When the block ends, so does every process that it has started here."""
    if placement.engine and source.path is None:
        raise ConfigError("A sweep on a cluster needs a config file, which each node loads.")
    if placement.engine == "slurm":
        require_slurm()
        yield partial(_on_slurm, Resources(extra=placement.sbatch))
    elif placement.engine == "ray":
        require_extra("ray", "ray")
        from muster.entry.engines import ray_driver

        def on_ray(request: Request) -> Run:
            _wait_for_release(request)
            experiment = request.parse(request.source.load().config)
            return ray_driver.start(request, experiment, bundle, Display(quiet=True), among=placement.parallel)

        bundle = ray_driver.bundle_of(source, display)
        with ray_driver.connection(placement.address, display):
            yield on_ray
    else:
        with ExitStack() as stack:
            yield _Here(stack, placement.parallel)


def _on_slurm(resources: Resources, request: Request) -> Run:
    display = Display(quiet=True)
    return Run(QueuedRoles(request, resources, display), display)


class _Here:
    """Starts runs on this machine, each with its share of the cores, and reuses their supervisors."""

    def __init__(self, stack: ExitStack, parallel: int) -> None:
        self._stack, self._cores = stack, max(1, available_cores() // parallel)
        self._idle: queue.SimpleQueue[Supervisor] = queue.SimpleQueue()

    def __call__(self, request: Request) -> Run:
        display = Display(quiet=True)
        config = request.source.load().config
        given = SystemSettings.model_validate(config.get("system", {}))
        system = fit_to_cores(given, request.parse(config).policy.pacing, self._cores)
        share = {"system.collectors": system.collectors, "system.learner_threads": system.learner_threads}
        _wait_for_release(request)
        supervisor = self._take()
        give_back = partial(self._idle.put, supervisor)
        try:
            roles = LocalRoles(supervisor, replace(request, source=request.source.changed(share)), display, give_back)
        except MusterError:
            give_back()
            raise
        return Run(roles, display)

    def _take(self) -> Supervisor:
        while not self._idle.empty():
            supervisor = self._idle.get()
            if supervisor.poll() is None:
                return supervisor
        supervisor = Supervisor()
        self._stack.callback(supervisor.end)
        return supervisor


def _wait_for_release(request: Request) -> None:
    """Wait until no coordinator holds the run's journal. Those of a sweep that was killed take a moment to exit."""
    assert request.dir is not None
    journal, deadline = RunFolder(request.dir).journal, time.monotonic() + _RELEASE_SECONDS
    while journal.exists() and journal.stat().st_size:
        try:
            return Journal(journal).close()
        except ConfigError as error:
            if "Another coordinator" not in str(error) or time.monotonic() > deadline:
                raise MachineFault(str(error)) from None
