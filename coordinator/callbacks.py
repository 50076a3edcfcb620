"""Calls a user's function inside the coordinator, so that one which exits or blocks is named."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from muster.core.system.errors import MusterError

log = logging.getLogger(__name__)

A = TypeVar("A")
R = TypeVar("R")

PATIENCE_SECONDS = 30.0


def guarded(function: Callable[[A], R], key: str, *, is_serial: bool) -> Callable[[A], R]:
    """Wrap the function that `key` names. A serial run only says that it waits, as it may be in a debugger."""

    def run(argument: A, result: Future[R]) -> None:
        try:
            result.set_result(function(argument))
        except Exception as error:
            result.set_exception(error)
        except BaseException as error:
            result.set_exception(MusterError(f"{key} raised {error!r}. To end a run, use `stop` or `muster stop`."))

    def call(argument: A) -> R:
        result: Future[R] = Future()
        threading.Thread(target=run, args=(argument, result), name=key, daemon=True).start()
        while not wait([result], PATIENCE_SECONDS).done:
            if not is_serial:
                raise MusterError(f"{key} has not returned after {PATIENCE_SECONDS:g} s, and all workers wait for it.")
            log.warning("Waiting for %s to return.", key)
        return result.result()

    return call
