"""How a command ends. It imports nothing slow until it has to."""

import sys
from typing import TYPE_CHECKING, NoReturn

if TYPE_CHECKING:
    from muster.core.protocol.status import Summary


def exit_with(summary: "Summary") -> NoReturn:
    if summary.error is not None:
        fail(summary.error, summary.exit_status)
    sys.exit(summary.exit_status)


def fail(cause: str, exit_status: int) -> NoReturn:
    from muster.entry.terminal.display import print_error

    print_error(f"Error: {cause}")
    sys.exit(exit_status)
