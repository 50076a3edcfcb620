"""What each worker of a run asks Ray for. It does not import Ray."""

import math

from muster.core.config.layout import Layout
from muster.worker.worker import WorkerOptions

_LEARNERS_SHARE = 0.51
"""A learner's share of a GPU that collectors use too. Over half, so Ray never puts two learners on one GPU."""


def needs_of(worker: WorkerOptions, layout: Layout, cluster_gpus: int, runs: int) -> dict[str, float]:
    """Return the actor's resource options, where this many `runs` share the cluster.

    Only collectors hold a CPU, so a full cluster still has room for the roles that a run cannot do without.
    Ray hides all GPUs from an actor that asks for none, so collectors on CUDA each ask for a part of one.
    """

    def wants_gpu(device: str) -> bool:
        return device.startswith("cuda") or (device == "auto" and cluster_gpus > 0)

    system = layout.system
    learns_on_gpu, acts_on_gpu = wants_gpu(system.learner_device), wants_gpu(system.collector_device)
    if worker.role == "learner":
        return {"num_cpus": 0, "num_gpus": _LEARNERS_SHARE if acts_on_gpu else 1} if learns_on_gpu else {}
    if not acts_on_gpu:
        return {} if worker.eval_only else {"num_cpus": 1}
    collectors_per_gpu = math.ceil(runs * (layout.collectors + layout.has_evaluator) / max(1, cluster_gpus))
    room = 1 - _LEARNERS_SHARE if learns_on_gpu else 1
    share = max(1, int(10_000 * room / collectors_per_gpu)) / 10_000  # Ray counts in ten-thousandths
    return {"num_cpus": 0 if worker.eval_only else 1, "num_gpus": share}
