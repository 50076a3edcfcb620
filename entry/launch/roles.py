"""Puts each role together from its parts."""

import faulthandler
import gc
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from muster.collector.service import CollectorService
from muster.coordinator import service
from muster.coordinator.coordinator import Coordinator
from muster.core.data.folder import RunFolder
from muster.core.http.server import listen, url_of
from muster.core.protocol.messages import Stop
from muster.core.protocol.status import Status, Summary
from muster.core.system.logs import redirect_output
from muster.core.system.memory import keep_freed_memory
from muster.core.system.processes import BROKEN_PIPE, maths_threads
from muster.entry.launch.request import Request
from muster.entry.launch.sharing import leave_code, offer_of, with_left_code
from muster.entry.terminal.banner import banner, join_advice
from muster.entry.terminal.display import Display
from muster.learner.service import LearnerService
from muster.policy import tape
from muster.policy.runtime.cores import available_cores
from muster.worker.daemon import Contact, Daemon
from muster.worker.service import Assignment, Service, WorkerSignals
from muster.worker.worker import WorkerOptions

_LINGER_SECONDS = 3.0


def report_tapes_to(signals: WorkerSignals) -> None:
    """Send this process's tape warnings and compiling status to a worker. Each distinct warning is shown once."""
    tape.warn = lambda text: signals.warn(text, topic=text)
    tape.show_activity = partial(setattr, signals, "activity")


def service_for(options: WorkerOptions, device: str | None = None) -> Callable[[Assignment], Service]:
    def build(assignment: Assignment) -> Service:
        report_tapes_to(assignment.signals)
        if options.role == "collector":
            return CollectorService(assignment, options.listen)
        threads = min(assignment.system.learner_threads, available_cores())
        torch.set_num_threads(max(threads, maths_threads()))
        return LearnerService(assignment, device=device)

    return build


def log_as(name: str) -> None:
    logging.basicConfig(format=f"%(asctime)s {name.replace('%', '%%')}: %(message)s", force=True)
    logging.getLogger("muster").setLevel(logging.INFO)


def log_to_folder(folder: RunFolder, name: str) -> None:
    redirect_output(folder.logs / f"{name}.log")
    faulthandler.enable()
    log_as(name)


def run_worker(contact: Contact, options: WorkerOptions, device: str | None = None) -> int:
    """Run a worker in this process, and return its exit status."""
    log_as(options.name)
    torch.set_num_threads(maths_threads())
    keep_freed_memory()
    gc.freeze()  # or each full collection would walk all of torch's objects
    return Daemon(contact, options, service_for(options, device)).run()


def run_coordinator(request: Request, display: Display) -> Summary:
    """Run the coordinator alone, in this process."""
    request, config = replace(request, source=with_left_code(request.source)).pin(display)
    experiment, offer, code = request.parse(config), offer_of(request.source, config), request.source.own_code
    leave_code(code)
    with code.imported(), listen(request.host, request.port) as listener:
        experiment, folder = request.locate(experiment)
        coordinator = Coordinator(experiment, folder, code, resume=request.resume, offer=offer.bundle)
        url = url_of(listener, from_outside=True)
        display.announce(banner(experiment.layout, folder, url))
        display.announce(join_advice(offer.commands(url, experiment.layout), offer.notices, folder, url))

        def show(status: Status) -> None:
            display.show(status)
            if display.has_lost_reader:
                coordinator.stop(Stop(signal=BROKEN_PIPE))

        return display.conclude(service.serve(coordinator, listener, show, linger_seconds=_LINGER_SECONDS))
