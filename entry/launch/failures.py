"""Passes the failure of a launcher's worker on to the coordinator, which ends the run with it."""

from collections.abc import Mapping

from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.protocol.messages import Failure, Stop
from muster.core.system.errors import MusterError
from muster.entry.launch.children import ExitReport


def stop_for(exit_reports: Mapping[str, ExitReport]) -> Stop | None:
    """Return the message that fails the run, if one of these workers has failed."""
    for name, report in exit_reports.items():
        if report.exit_status:
            failure = Failure(
                cause=f"{name}: {report.text}",
                exit_status=2 if report.exit_status == 2 else 1,
                is_machine_fault=report.is_machine_fault,
            )
            return Stop(failure=failure)
    return None


def report_failure(exit_reports: Mapping[str, ExitReport], url: str, folder: RunFolder) -> None:
    """Tell the coordinator if one of these workers has failed. If it cannot be told, raise the failure here."""
    stop = stop_for(exit_reports)
    if stop is None or stop.failure is None:
        return
    try:
        Client(url, folder.path).stop(stop)
    except MusterError:
        if not folder.summary.exists():  # with a summary, the run has just ended for this same cause
            failure = stop.failure
            raise ExitReport(failure.exit_status, failure.cause, failure.is_machine_fault).error() from None
