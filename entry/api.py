"""Training from Python."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from muster.core.config.source import ConfigLike, ConfigSource
from muster.entry.launch.local import start_run
from muster.entry.launch.request import Request
from muster.entry.terminal.display import Display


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
    with start_run(Request(source, None if dir is None else Path(dir), resume), Display(), serial=serial) as run:
        return run.result()


def parallel_pipeline(configs: Sequence[Mapping[str, Any]], seed: int | None = None) -> dict[str, Any]:
    """Train a DI-engine config: `[main_config, create_config, system_config]`, or the first two."""
    return train(configs, seed)


def check_conformance(
    policy: Mapping[str, Any], actions: Literal["discrete", "box"] = "discrete", env_steps: int = 30_000
) -> None:
    """Raises `MusterError` unless the policy, given as a config's `policy` dict, passes three checks.

    With each mode alone in a fresh process, it learns a toy task within `env_steps`. Its best snapshot,
    loaded here, scores as it did there. And a learner resumed from a checkpoint learns as one that never stopped.
    """
    from muster.entry.tools.conformance import check

    check(policy, actions, env_steps)
