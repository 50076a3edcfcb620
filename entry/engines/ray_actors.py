"""Runs a job's roles as Ray actors, and replaces an actor that dies."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from muster.core.config.bundle import Bundle
from muster.core.config.source import ConfigSource
from muster.core.http.client import Client
from muster.core.http.token import ensure_token
from muster.core.system.processes import abandon
from muster.entry.engines.job import Job
from muster.entry.engines.ray_needs import needs_of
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
    """A Ray actor that runs one role to its end, in a single call."""

    def run(self, job: Job, bundle: Bundle, token: str, main: Callable[..., ExitReport], *arguments: Any) -> ExitReport:
        os.environ["MUSTER_TOKEN"] = token  # in a runtime_env, it would show on Ray's command lines
        with tempfile.TemporaryDirectory(prefix="muster-code-", ignore_cleanup_errors=True) as code:
            try:
                path = bundle.unpack(Path(code).resolve())
                os.chdir(code)
                source = ConfigSource(path, changes=job.source.changes, code=job.source.own_code.moved_to(path.parent))
                exit_report = main(dataclasses.replace(job, source=source), *arguments)
            except Exception as error:
                exit_report = ExitReport.of(error)
        if exit_report.exit_status > 128:  # it was signalled, as when its node is shut down
            abandon(exit_report.exit_status)
        return exit_report


def _work(job: Job, url: str, options: WorkerOptions) -> ExitReport:
    return ExitReport(run_worker(Contact(url), dataclasses.replace(options, folder=None, source=job.source)))


class _ActorSpec(NamedTuple):
    name: str
    placement: dict[str, Any]
    call: tuple[Any, ...]


class Actors(Roles):
    def __init__(self, job: Job, bundle: Bundle, host: str, port: int, url: str, display: Display, runs: int) -> None:
        """Start the coordinator on this node, where the run folder is. This many `runs` share the cluster."""
        self._job, self._url, self._display, self._runs = job, url, display, runs
        self._arguments = job, ray.put(bundle), ensure_token(job.folder.path)
        self.folder, self.coordinator = job.folder, Client(url, job.folder.path)
        self.metrics_offset = job.folder.progress()
        self._restarts = RestartPolicy(job.folder)
        self._running: dict[Any, tuple[_ActorSpec, object]] = {}
        """Each actor's spec and the handle that keeps it alive, by the reference to its call's result."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._start(_ActorSpec(COORDINATOR, {"num_cpus": 0, "scheduling_strategy": here}, (Job.coordinate, host, port)))

    def on_first_answer(self) -> None:
        self._display.announce(banner(self._job.layout, self.folder, self._url))
        gpus = int(ray.cluster_resources().get("GPU", 0))
        for options in self._job.workers:
            placement = {"scheduling_strategy": "SPREAD", **needs_of(options, self._job.layout, gpus, self._runs)}
            self._start(_ActorSpec(options.name, placement, (_work, self._url, options)))

    def exit_reports(self, seconds: float) -> dict[str, ExitReport]:
        gone = {}
        for result in ray.wait(list(self._running), timeout=seconds)[0]:
            spec, _ = self._running.pop(result)
            try:
                gone[spec.name] = ray.get(result)
            except ray.exceptions.RayError as error:
                self._restarts.count_crash(spec.name)
                if refusal := self._restarts.refusal(spec.name, "lost its actor", is_machine_fault=True):
                    gone[spec.name] = refusal._replace(text=f"{refusal.text}\n{_ADVICE.format(error)}")
                else:
                    self._start(spec)
        return gone

    def close(self) -> None:
        """Give dismissed workers a moment to close their envs. An actor ends with its handle."""
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=DISMISSAL_SECONDS)
        self._running.clear()

    def _start(self, spec: _ActorSpec) -> None:
        kind: Any = ray.remote(Role)
        actor = kind.options(**spec.placement).remote()
        self._running[actor.run.remote(*self._arguments, *spec.call)] = spec, actor
