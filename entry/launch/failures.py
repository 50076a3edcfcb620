"""Passes the failure of a launcher's worker on to the coordinator, which ends the run with it."""

from collections.abc import Mapping

from muster.core.data.folder import RunFolder
from muster.core.http.client import Client
from muster.core.protocol.messages import Failure, Stop
from muster.core.system.errors import MusterError, error_for
from muster.entry.launch.children import ExitReport


def stop_for(exit_reports: Mapping[str, ExitReport]) -> Stop | None:
    """What to tell the coordinator, if one of these workers has failed."""
    for name, (exit_status, text) in exit_reports.items():
        if exit_status:
            return Stop(failure=Failure(cause=f"{name}: {text}", exit_status=2 if exit_status == 2 else 1))
    return None


def report_failure(exit_reports: Mapping[str, ExitReport], url: str, folder: RunFolder) -> None:
    """Raises the failure here if the coordinator cannot be told."""
    if (stop := stop_for(exit_reports)) and stop.failure:
        try:
            Client(url, folder.path).stop(stop)
        except MusterError:
            if not folder.summary.exists():  # or else it has just ended, for this same cause
                raise error_for(stop.failure.exit_status, stop.failure.cause) from None
