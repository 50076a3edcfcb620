"""A run that is handed to an engine: its settings as they were when it was submitted, and its roles."""

from dataclasses import dataclass

from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.records.resume import open_run
from muster.core.config.code import Json
from muster.core.config.settings import Outline, SystemSettings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.server import listen
from muster.entry.launch.children import COORDINATOR, ExitReport
from muster.entry.launch.layout import local_workers
from muster.entry.launch.request import Request
from muster.entry.launch.roles import log_to_folder
from muster.policy.runtime.cores import fit_to_cores
from muster.policy.runtime.experiment import Experiment
from muster.worker.worker import WorkerOptions


@dataclass(frozen=True)
class Job:
    config: Json
    source: ConfigSource
    """The config file, which supplies code only."""
    folder: RunFolder

    @classmethod
    def of(cls, request: Request, experiment: Experiment, cores: int) -> "Job":
        """Fit collectors to the engine's cores, but not learner threads: the free cores may be on other nodes."""
        experiment, folder = request.locate(experiment)
        given = SystemSettings.model_validate(request.source.load().config.get("system", {}))
        system = experiment.json["system"] | {"learner_threads": given.learner_threads}
        if not experiment.settings.env.is_external:  # whose layout follows from no count of cores
            system["collectors"] = fit_to_cores(given, experiment.policy.pacing, cores).collectors
        return cls(experiment.json | {"system": system}, request.source, folder)

    def experiment(self) -> Experiment:
        return Experiment.stored(self.config, self.source.load().config)

    def check_folder(self, *, resume: bool) -> None:
        """Refuse a folder that `muster run` would refuse, so that each of the job's coordinators can simply resume."""
        open_run(self.folder, self.experiment(), resume=resume).journal.close()

    @property
    def outline(self) -> Outline:
        return Outline.of(self.config)

    @property
    def workers(self) -> list[WorkerOptions]:
        return local_workers(self.outline, self.folder, self.source)

    def coordinate(self, host: str, port: int) -> ExitReport:
        """Run the coordinator in this process. The report holds its last status."""
        log_to_folder(self.folder, COORDINATOR)
        experiment = self.experiment()
        with listen(host, port) as listener:
            coordinator = Coordinator(experiment, self.folder, resume=True)
            return ExitReport(0, service.serve(coordinator, listener, lambda _: None).model_dump_json())
