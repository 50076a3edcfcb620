"""A job's roles as Ray actors. Ray places them, and restarts one that dies."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from muster.core.config.source import ConfigSource
from muster.worker.daemon import Contact
from muster.core.system.processes import abandon
from muster.core.http.token import ensure_token
from muster.worker.worker import WorkerOptions
from muster.entry.launch.children import MAX_CRASHES, Farewell
from muster.entry.engines.bundle import Bundle
from muster.entry.engines.job import COORDINATOR, Job
from muster.entry.launch.roles import run_worker

_DISMISSAL_SECONDS = 3.0
_EPITAPH = (
    "Its actor cannot start, or keeps dying without the run getting on. "
    "Check that every node has this Muster, and see Ray's logs. Ray says: {}"
)


class Role:
    """The actor. After a restart Ray repeats its one call."""

    def run(self, job: Job, bundle: Bundle, token: str, main: Callable[..., Farewell], *arguments: Any) -> Farewell:
        assert job.source.path is not None
        os.environ["MUSTER_TOKEN"] = token  # in a runtime_env, it would show on Ray's command lines
        with tempfile.TemporaryDirectory(prefix="muster-code-", ignore_cleanup_errors=True) as code:
            try:
                bundle.unpack(Path(code))
                os.chdir(code)
                source = ConfigSource(Path(code, job.source.path.name), changes=job.source.changes)
                farewell = main(dataclasses.replace(job, source=source), *arguments)
            except Exception as error:
                farewell = Farewell.of(error)
        if farewell.exit_status > 128:  # it was signalled, as when its node is shut down
            abandon(farewell.exit_status)
        return farewell


def _work(job: Job, url: str, options: WorkerOptions) -> Farewell:
    return Farewell(run_worker(Contact(url), dataclasses.replace(options, folder=None, source=job.source)))


class _Order(NamedTuple):
    name: str
    placement: dict[str, Any]
    call: tuple[Any, ...]


class Actors:
    def __init__(self, job: Job, bundle: Bundle, host: str, port: int, url: str) -> None:
        """Starts the coordinator on this node, where the run folder is."""
        self._job, self._url = job, url
        self._luggage = job, ray.put(bundle), ensure_token(job.folder.path)
        self._running: dict[Any, tuple[_Order, object, int]] = {}
        """By its call's result: what an actor is, the handle that keeps it alive, and the progress at its start."""
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._start(_Order(COORDINATOR, {"num_cpus": 0, "scheduling_strategy": here}, (Job.coordinate, host, port)))

    def start_workers(self) -> None:
        for options in self._job.workers:
            placement = {"scheduling_strategy": "SPREAD", **self._needs(options)}
            self._start(_Order(options.name, placement, (_work, self._url, options)))

    def farewells(self, seconds: float) -> dict[str, Farewell]:
        gone = {}
        for result in ray.wait(list(self._running), timeout=seconds)[0]:
            order, _, progress = self._running.pop(result)
            try:
                gone[order.name] = ray.get(result)
            except ray.exceptions.RayError as error:
                if self._job.folder.progress() != progress:  # Ray's count of restarts never starts again, but ours does
                    self._start(order)
                else:
                    gone[order.name] = Farewell(1, _EPITAPH.format(error))
        return gone

    def close(self) -> None:
        """Give dismissed workers a moment to close their envs. The actors end with the connection to Ray."""
        if self._running:
            ray.wait(list(self._running), num_returns=len(self._running), timeout=_DISMISSAL_SECONDS)

    def _needs(self, options: WorkerOptions) -> dict[str, int]:
        """Only collectors hold a CPU, so a full cluster still has room for the roles that a run cannot do without."""
        if options.role == "collector":
            return {} if options.eval_only else {"num_cpus": 1}
        device = self._job.config["system"]["learner_device"]
        wants_gpu = device.startswith("cuda") or (device == "auto" and "GPU" in ray.cluster_resources())
        return {"num_cpus": 0, "num_gpus": 1} if wants_gpu else {}

    def _start(self, order: _Order) -> None:
        kind: Any = ray.remote(Role)
        actor = kind.options(max_restarts=MAX_CRASHES - 1, max_task_retries=-1, **order.placement).remote()
        self._running[actor.run.remote(*self._luggage, *order.call)] = order, actor, self._job.folder.progress()
