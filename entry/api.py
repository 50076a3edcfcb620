"""Training, scoring and exporting from Python."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from muster.core.config.section import Section, validate
from muster.core.config.source import ConfigLike, ConfigSource, find_config
from muster.core.system.errors import ConfigError
from muster.core.system.extras import require_extra
from muster.entry.launch.local import start_run
from muster.entry.launch.request import Request
from muster.entry.launch.run import Run, signal_error
from muster.entry.terminal.display import Display
from muster.entry.terminal.output import new_dataset, new_picture

PathLike = str | os.PathLike[str]


def start(
    config: ConfigLike,
    seed: int | None = None,
    dir: PathLike | None = None,
    *,
    resume: bool = False,
    serial: bool = False,
    quiet: bool = False,
) -> Run:
    """Start a whole cluster on this machine, as `muster run` does, and return its handle. Use it in a `with` block.

    Raises `ConfigError` for a bad config. The calling script is never run again, so it needs no `__main__` guard.
    """
    source = ConfigSource.of(config).changed({} if seed is None else {"seed": seed})
    return start_run(Request(source, None if dir is None else Path(dir), resume), Display(quiet=quiet), serial=serial)


def train(
    config: ConfigLike,
    seed: int | None = None,
    dir: PathLike | None = None,
    *,
    resume: bool = False,
    serial: bool = False,
    quiet: bool = False,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
) -> dict[str, Any]:
    """Start a run, call `on_metrics` with each new row, and return what `summary.json` holds.

    Raises `MusterError` if the run fails. Ctrl-C, or an error in `on_metrics`, is raised once the run is checkpointed.
    """
    if on_metrics is not None and not callable(on_metrics):
        raise ConfigError(f"on_metrics must be a function that takes a row, not {on_metrics!r:.80}.")
    with start(config, seed, dir, resume=resume, serial=serial, quiet=quiet) as run:
        if on_metrics is not None:
            for row in run.metrics():
                on_metrics(row)
        return run.result()


def sweep(
    config: ConfigLike,
    dir: PathLike | None = None,
    *,
    trials: int | None = None,
    parallel: int = 1,
    resume: bool = False,
    quiet: bool = False,
    engine: Literal["slurm", "ray"] | None = None,
    sbatch: Sequence[str] = (),
    address: str = "auto",
) -> dict[str, Any]:
    """Search the config's `sweep.space`, as `muster sweep` does. Returns what `sweep.json` holds."""
    require_extra("sweep", "optuna")
    from muster.entry.sweeps.launchers import Placement
    from muster.entry.sweeps.search import Interrupted, run_sweep

    source = ConfigSource.of(config).changed({} if trials is None else {"sweep.trials": trials})
    request = Request(source, None if dir is None else Path(dir), resume)
    try:
        return run_sweep(request, Placement(parallel, engine, sbatch, address), Display(quiet=quiet))
    except Interrupted as signalled:
        raise signal_error(signalled.exit_status) from None


def derive(path: PathLike, changes: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return the config of another file, or a bundled one, with new values by dotted key. A config file may call it."""
    return ConfigSource(find_config(Path(path))).changed(changes or {}).load().config


class _Episodes(Section):
    episodes: Annotated[int, Field(ge=1, le=1_000_000)] | None
    seed: Annotated[int, Field(ge=0, le=2**30)]
    set: dict[str, Any]


def evaluate(
    path: PathLike,
    episodes: int | None = None,
    seed: int = 0,
    *,
    sample: bool | None = None,
    set: Mapping[str, Any] | None = None,
    config: ConfigLike | None = None,
    against: PathLike | Callable[[Any, Any], Any] | None = None,
    record: PathLike | None = None,
    trace: PathLike | None = None,
) -> dict[str, Any]:
    """Score a snapshot, or a run folder's best one. Returns what `muster eval --json` prints."""
    from muster.entry.tools.evaluate import evaluate

    asked = validate(_Episodes, {"episodes": episodes, "seed": seed, "set": set or {}})
    changes = asked.set | ({} if sample is None else {"policy.eval.sample": sample})
    with (
        new_dataset(None if record is None else Path(record)) as dataset,
        new_picture(None if trace is None else Path(trace)) as picture,
    ):
        policy, source = Path(path).expanduser(), _code_of(config)
        scores = evaluate(policy, source, asked.episodes, asked.seed, None, changes, against, dataset, picture)
    for warning in scores["warnings"]:
        warnings.warn(warning, stacklevel=2)
    return scores


def export(
    path: PathLike,
    output: PathLike,
    *,
    config: ConfigLike | None = None,
    group: str | None = None,
    sample: bool | None = None,
    float32: bool = False,
) -> Path:
    """Write a snapshot, or a run folder's best one, as a new .onnx file, or a .c and its header. Returns its path."""
    from muster.entry.tools.export import export

    target = Path(output).expanduser()
    export(Path(path).expanduser(), _code_of(config), target, group, sample, float32)
    return target


def episodes(path: PathLike) -> Iterator[dict[str, Any]]:
    """Yield each episode that a live or a finished run has kept, in the order in which they ended.

    Each is a dict of `observation` (one more than the steps), `action` as the env got it, raw `reward`, `info` by key,
    and `end`. If the store is damaged, only whole episodes come, and then a warning counts what was left out.
    """
    from muster.core.data.episodes import KeptEpisodes
    from muster.entry.tools.episodes import as_dicts

    return as_dicts(KeptEpisodes(Path(path).expanduser()))


def _code_of(config: ConfigLike | None) -> ConfigSource | None:
    return None if config is None else ConfigSource.of(config)


def parallel_pipeline(configs: Sequence[Mapping[str, Any]], seed: int | None = None) -> dict[str, Any]:
    """Train a DI-engine config: `[main_config, create_config, system_config]`, or the first two."""
    return train(configs, seed)


def check_conformance(
    policy: Mapping[str, Any], actions: Literal["discrete", "box"] = "discrete", env_steps: int = 30_000
) -> None:
    """Check a policy, given as a config's `policy` dict, in four ways. Raises `MusterError` if it fails one.

    With each mode alone in a fresh process, it learns a toy task within `env_steps`. Its best snapshot,
    loaded here, scores as it did there. A learner resumed from a checkpoint learns as one that never stopped.
    And what is declared `tapeable` can be taped, and learns the same without a tape.
    """
    from muster.entry.tools.conformance import check

    check(policy, actions, env_steps)
