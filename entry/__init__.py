"""The command line, the Python API and the launchers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from muster.core.system.errors import ConfigError, MusterError
    from muster.entry.api import (
        check_conformance,
        derive,
        episodes,
        evaluate,
        export,
        parallel_pipeline,
        start,
        sweep,
        train,
    )
    from muster.entry.launch.run import Run

__all__ = [
    "ConfigError",
    "MusterError",
    "Run",
    "check_conformance",
    "derive",
    "episodes",
    "evaluate",
    "export",
    "parallel_pipeline",
    "start",
    "sweep",
    "train",
]


def __getattr__(name: str) -> Any:
    """Import the API on first use, as the command line has to set thread counts before NumPy is loaded."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from muster.core.system import errors
    from muster.entry import api

    return getattr(api if hasattr(api, name) else errors, name)
