"""A real coordinator and real workers in this process, which move only when a test lets them."""

from contextlib import ExitStack, closing

from muster.coordinator.coordinator import Coordinator
from muster.coordinator.housekeeper import Housekeeper
from muster.core.config.source import ConfigSource
from muster.core.data.folder import RunFolder
from muster.entry.launch.layout import local_workers
from muster.entry.launch.roles import service_for
from muster.policy.runtime.experiment import Experiment
from muster.worker.worker import Worker


class Turns(ExitStack):
    def __init__(self, config, path, resume=False, wrap_link=lambda link: link, is_serial=True):
        super().__init__()
        source, self.folder = ConfigSource.of(config), RunFolder(path)
        source = source.pin()[0] if source.path else source
        self.experiment = experiment = Experiment.parse(source.load().config)
        coordinator = Coordinator(experiment, self.folder, source.code, resume=resume, is_serial=is_serial)
        self.coordinator = self.enter_context(closing(coordinator))
        self.ledger, self.housekeeper = coordinator.ledger, Housekeeper(coordinator, None)
        self.link = wrap_link(coordinator)
        self.workers = {}
        for options in local_workers(experiment.layout, self.folder, source):
            self.start(options)

    def start(self, options):
        self.workers[options.name] = self.enter_context(closing(Worker(self.link, options, service_for(options))))

    def replace(self, name):
        """As if the worker were killed and started again."""
        self.start(self.workers[name].options)

    def learn_mode(self):
        return self.workers["learner"]._service._trainer.modes[""]

    def run(self, until=None, without=(), rounds=10_000):
        """Gives the workers turns until the condition holds, or by default until the run has ended."""
        for _ in range(rounds):
            for name, worker in self.workers.items():
                if until() if until else self.ledger.ended:
                    return self.housekeeper.update() if until else self.housekeeper.finish()
                if name not in without:
                    worker.turn(wait_seconds=0)
        raise AssertionError(f"stuck, waiting for {self.coordinator.status().waiting_for}")
