"""The workers that a launcher starts for a config."""

from muster.core.config.layout import Layout
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Role
from muster.worker.worker import WorkerOptions


def local_workers(layout: Layout, folder: RunFolder, source: ConfigSource | None) -> list[WorkerOptions]:
    def worker(role: Role, name: str, eval_only: bool = False) -> WorkerOptions:
        return WorkerOptions(role, name, folder.path, source, eval_only=eval_only, essential=True)

    learners = layout.system.learners
    workers = [worker("learner", f"learner-{index}" if learners > 1 else "learner") for index in range(learners)]
    workers += [worker("collector", f"collector-{index}") for index in range(layout.collectors)]
    if layout.has_evaluator:
        workers.append(worker("collector", "evaluator", eval_only=True))
    return workers
