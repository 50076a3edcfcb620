"""Training from Python."""

import os
import signal
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydict import EasyDict

from muster.core.config.source import ConfigLike, ConfigSource
from muster.core.system.errors import error_for
from muster.entry.terminal.display import Display
from muster.entry.launch.local import launch
from muster.entry.launch.request import Request


def train(
    config: ConfigLike,
    seed: int | None = None,
    dir: str | os.PathLike[str] | None = None,
    *,
    resume: bool = False,
    serial: bool = False,
) -> dict[str, Any]:
    """Run a whole cluster on this machine, as `muster run` does, and return what `summary.json` holds.

    Raises `ConfigError` for a bad config, and `MusterError` if the run fails. Ctrl-C is raised once the
    run is checkpointed. The calling script is never run again, so it needs no `__main__` guard.
    """
    source = ConfigSource.of(config).changed({} if seed is None else {"seed": seed})
    request = Request(source, None if dir is None else Path(dir), resume)
    with Display() as display:
        summary = launch(request, display, serial=serial)
    if summary.error is not None:
        raise error_for(summary.exit_status, summary.error)
    if summary.exit_status == 128 + signal.SIGINT:
        raise KeyboardInterrupt
    if summary.exit_status:
        raise SystemExit(summary.exit_status)
    result: dict[str, Any] = EasyDict(summary.model_dump())
    return result


def parallel_pipeline(configs: Sequence[Mapping[str, Any]], seed: int | None = None) -> dict[str, Any]:
    """Train a DI-engine config: `[main_config, create_config, system_config]`, or the first two."""
    return train(configs, seed)
