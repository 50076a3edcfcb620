"""A run that is handed to an engine: its settings as they were when it was submitted, and its roles."""

from dataclasses import dataclass
from pathlib import Path

from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.coordinator.records.resume import open_run
from muster.core.config.code import Json
from muster.core.config.layout import Layout
from muster.core.config.own_code import OwnCode
from muster.core.config.settings import SystemSettings
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.core.http.server import listen
from muster.core.system.errors import ConfigError, MachineFault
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
    layout: Layout
    source: ConfigSource
    """The config file with its pinned code. It supplies code only."""
    folder: RunFolder

    @classmethod
    def of(cls, request: Request, experiment: Experiment, cores: int) -> "Job":
        """Fit collectors to the engine's cores, but not learner threads: the free cores may be on other nodes."""
        experiment, folder = request.locate(experiment)
        given = SystemSettings.model_validate(request.source.load().config.get("system", {}))
        experiment = experiment.with_system(learner_threads=given.learner_threads)
        if not experiment.settings.env.is_external:  # with external simulators, the cores do not set the collectors
            pacing = experiment.policy.pacing
            reserved = given.learners if pacing.unit.has_steps else 0  # in a job, a busy learner has a core to itself
            collectors = fit_to_cores(given, pacing, cores - reserved).collectors
            experiment = experiment.with_system(collectors=collectors)
        return cls(experiment.json, experiment.layout, request.source, folder)

    @classmethod
    def from_arguments(cls, config: Json, layout: str, path: str, folder: str, sha256: str = "") -> "Job":
        """Take the code with this hash from the run folder's copy. A dry run leaves none, so then read its files."""
        file, run = Path(path), RunFolder(Path(folder))
        copy = run.code_copy(sha256)
        if copy.exists():
            code = OwnCode.verified(copy.read_bytes(), sha256, str(copy)).moved_to(file.parent)
        else:
            code = OwnCode.read(file).with_named(config).with_origin(config)
        if sha256 not in ("", code.manifest.sha256):
            raise ConfigError(
                f"{file} or a module that it imports has been edited since this job's script was written. "
                "To train with the edited code, submit it again with --resume."
            )
        return cls(config, Layout.model_validate_json(layout), ConfigSource(file, code=code), run)

    @property
    def arguments(self) -> list[str]:
        """The layout, the config's path, the run folder and the code's hash: what `from_arguments` takes."""
        sha256 = self.source.own_code.manifest.sha256
        return [self.layout.model_dump_json(), str(self.source.path), str(self.folder.path), sha256]

    @property
    def code_copy(self) -> Path:
        return self.folder.code_copy(self.source.own_code.manifest.sha256)

    def save_code(self) -> None:
        """Copy the code into the run folder, where every node and every requeue finds it."""
        self.folder.make()
        try:
            self.source.own_code.save(self.code_copy)
        except OSError as error:
            raise MachineFault(f"Cannot write {self.code_copy}: {error.strerror}.") from None

    def experiment(self) -> Experiment:
        with self.source.own_code.imported():
            return Experiment.stored(self.config, self.source.load().config)

    def check_folder(self, *, resume: bool) -> None:
        """Refuse a folder that `muster run` would refuse, so that each of the job's coordinators can simply resume."""
        open_run(self.folder, self.experiment(), self.source.own_code.manifest, resume=resume).journal.close()

    @property
    def workers(self) -> list[WorkerOptions]:
        return local_workers(self.layout, self.folder, self.source)

    def coordinate(self, host: str, port: int) -> ExitReport:
        """Run the coordinator in this process. The report holds its last status."""
        log_to_folder(self.folder, COORDINATOR)
        experiment, code = self.experiment(), self.source.own_code
        with code.imported(), listen(host, port) as listener:
            coordinator = Coordinator(experiment, self.folder, code, resume=True)
            return ExitReport(0, service.serve(coordinator, listener, lambda _: None).model_dump_json())
