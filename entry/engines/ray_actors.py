"""A job's roles as Ray actors. Ray places them, also one that takes the place of another that has died."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from muster.core.config.source import ConfigSource
from muster.core.http.client import Client
from muster.core.http.token import ensure_token
from muster.core.system.processes import abandon
from muster.entry.engines.bundle import Bundle
from muster.entry.engines.job import Job
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.node import DISMISSAL_SECONDS, RestartPolicy
from muster.entry.launch.roles import run_worker
from muster.entry.launch.run import Roles
from muster.entry.terminal.banner import banner
from muster.entry.terminal.display import Display
from muster.worker.daemon import Contact
from muster.worker.worker import WorkerOptions

_ADVICE = "Check that every node has this Muster, and see Ray's logs. Ray says: {}"


class Role:
    """The actor, which gets one call."""

    def run(self, job: Job, bundle: Bundle, token: str, main: Callable[..., ExitReport], *arguments: Any) -> ExitReport:
        assert job.source.path is not None
        os.environ["MUSTER_TOKEN"] = token  # in a runtime_env, it would show on Ray's command lines
        with tempfile.TemporaryDirectory(prefix="muster-code-", ignore_cleanup_errors=True) as code:
            try:
                bundle.unpack(Path(code))
                os.chdir(code)
                source = ConfigSource(Path(code, job.source.path.name), changes=job.source.changes)
                exit_report = main(dataclasses.replace(job, source=source), *arguments)
            except Exception as error:
                exit_report = ExitReport.of(error)
        if exit_report.exit_status > 128:  # it was signalled, as when its node is shut down
            abandon(exit_report.exit_status)
        return exit_report


def _work(job: Job, url: str, options: WorkerOptions) -> ExitReport:
    return ExitReport(run_worker(Contact(url), dataclasses.replace(options, folder=None, source=job.source)))


class _Order(NamedTuple):
    name: str
    placement: dict[str, Any]
    call: tuple[Any, ...]


class Actors(Roles):
    def __init__(self, job: Job, bundle: Bundle, host: str, port: int, url: str, display: Display) -> None:
        """Starts the coordinator on this node, where the run folder is."""
        self._job, self._url, self._display = job, url, display
        self._arguments = job, ray.put(bundle), ensure_token(job.folder.path)
        self.folder, self.coordinator = job.folder, Client(url, job.folder.path)
        self.metrics_offset = job.folder.progress()
        self._restarts = RestartPolicy(job.folder)
        self._running: dict[Any, tuple[_Order, object]] = {}
        """By its call's result: what an actor is, and the handle that keeps it alive."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._start(_Order(COORDINATOR, {"num_cpus": 0, "scheduling_strategy": here}, (Job.coordinate, host, port)))

    def on_first_answer(self) -> None:
        self._display.announce(banner(self._job.outline, self.folder, self._url))
        for options in self._job.workers:
            placement = {"scheduling_strategy": "SPREAD", **self._needs(options)}
            self._start(_Order(options.name, placement, (_work, self._url, options)))

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        gone = {}
        for result in ray.wait(list(self._running), timeout=seconds)[0]:
            order, _ = self._running.pop(result)
            try:
                gone[order.name] = ray.get(result)
            except ray.exceptions.RayError as error:
                self._restarts.count_crash(order.name)
                if refusal := self._restarts.refusal(order.name, "lost its actor"):
                    gone[order.name] = ExitReport(1, f"{refusal.text}\n{_ADVICE.format(error)}")
                else:
                    self._start(order)
        return gone

    def close(self) -> None:
        """Give dismissed workers a moment to close their envs. An actor ends with its handle."""
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=DISMISSAL_SECONDS)
        self._running.clear()

    def _needs(self, options: WorkerOptions) -> dict[str, int]:
        """Only collectors hold a CPU, so a full cluster still has room for the roles that a run cannot do without."""
        if options.role == "collector":
            return {} if options.eval_only else {"num_cpus": 1}
        device = self._job.outline.system.learner_device
        wants_gpu = device.startswith("cuda") or (device == "auto" and "GPU" in ray.cluster_resources())
        return {"num_cpus": 0, "num_gpus": 1} if wants_gpu else {}

    def _start(self, order: _Order) -> None:
        kind: Any = ray.remote(Role)
        actor = kind.options(**order.placement).remote()
        self._running[actor.run.remote(*self._arguments, *order.call)] = order, actor
