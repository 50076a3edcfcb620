"""Passes the failure of a launcher's worker on to the coordinator, which ends the run with it."""

from collections.abc import Mapping

from muster.core.http.client import Client
from muster.core.system.errors import MusterError, error_for
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Failure, Stop
from muster.entry.launch.children import Farewell


def stop_for(farewells: Mapping[str, Farewell]) -> Stop | None:
    """What to tell the coordinator, if one of these workers has failed."""
    for name, (exit_status, text) in farewells.items():
        if exit_status:
            return Stop(failure=Failure(cause=f"{name}: {text}", exit_status=2 if exit_status == 2 else 1))
    return None


def report_failure(farewells: Mapping[str, Farewell], url: str, folder: RunFolder) -> None:
    """Raises the failure here if the coordinator cannot be told."""
    if (stop := stop_for(farewells)) and stop.failure:
        try:
            Client(url, folder.path).stop(stop)
        except MusterError:
            if not folder.summary.exists():  # or else it has just ended, for this same cause
                raise error_for(stop.failure.exit_status, stop.failure.cause) from None
