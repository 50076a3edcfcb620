"""Finds runs, groups those that differ only by seed, and reads one metric of each."""

import difflib
import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from numpy.typing import ArrayLike

from muster.coordinator.records.history import AXES, History, Series
from muster.core.config.code import Json
from muster.core.config.dotted import dotted
from muster.core.data.folder import RunFolder, read_json
from muster.core.system.errors import ConfigError, DamagedFile
from muster.entry.terminal.display import printable

Curve = tuple[ArrayLike, ArrayLike]
"""A curve's x and y values, with at least one point."""

_POINTS = 2048
_SETTINGS_IN_A_LABEL = 4
_RETURNS = ("eval_return", "episode_return")
_LABELS = {
    "env_steps": "env steps",
    "seconds": "wall time in seconds",
    "eval_return": "evaluation return",
    "episode_return": "training return",
}


@dataclass(frozen=True)
class Comparison:
    groups: dict[str, list[Curve]]
    x_label: str
    y_label: str
    remarks: list[str]
    """Lines for the user about runs that were left out, or that repeat a seed."""
    folders: dict[str, list[Path]]
    """The run folder of each of a group's curves."""
    envs: dict[str, str]
    """The name of each group's env. Scores on different envs cannot be compared."""


@dataclass(frozen=True)
class _Run:
    path: Path
    config: Json
    series: dict[str, Series]
    counts_updates: bool
    """Whether the run took no env step, so that its series have updates in place of those."""
    settings: dict[str, str] = field(default_factory=dict)
    """The config by dotted key, without the seed."""

    @property
    def seed(self) -> str:
        return str(self.config.get("seed"))


def compare(paths: list[Path], metric: str | None, against: str) -> Comparison:
    if against not in AXES:
        raise ConfigError(f"--against must be {' or '.join(AXES)}, not {against}.")
    wanted = _RETURNS if metric is None else (metric,)
    seen: set[str] = set()
    folders: dict[Path, Path] = {}
    runs: list[_Run] = []
    remarks: list[str] = []
    for given in paths:
        try:
            folders |= {path.resolve(): path for path in _run_folders(given.expanduser())}
        except ConfigError as error:
            if len(paths) == 1 or not given.expanduser().exists():  # `runs/*` may match more than runs
                raise
            remarks.append(f"Left out: {error}")
    for path in folders.values():
        try:
            runs.append(_read(path, wanted, seen))
        except (DamagedFile, OSError, ValueError, TypeError) as error:
            if len(folders) == 1:
                raise ConfigError(f"Cannot read the run in {path}: {error}") from None
            remarks.append(f"Left out {path}, which cannot be read: {error}")
    for run, settings in zip(runs, settings_of([run.config for run in runs]), strict=True):
        run.settings.update({key: value for key, value in settings.items() if key != "seed"})
    alike: dict[frozenset[tuple[str, str]], list[_Run]] = defaultdict(list)
    for run in runs:
        if run.series:
            alike[frozenset(run.settings.items())].append(run)
    if not alike:
        raise ConfigError("\n".join([_nothing_to_draw(wanted, seen), *remarks]))

    # One band never mixes two metrics, so a group takes the first that any of its runs has.
    chosen = [max(wanted, key=lambda name: any(name in run.series for run in group)) for group in alike.values()]
    is_mixed = len(set(chosen)) > 1
    groups: dict[str, list[Curve]] = {}
    drawn: dict[str, list[Path]] = {}
    envs: dict[str, str] = {}
    for group, name in zip(alike.values(), chosen, strict=True):
        members = [run for run in group if name in run.series]
        notes = [f"{len(members)} runs"] if len(members) > 1 else []
        if is_mixed:
            notes.append(_LABELS.get(name, name))
        title = _title(group[0], [other[0] for other in alike.values()])
        label = printable(f"{title} ({', '.join(notes)})" if notes else title)
        groups[label] = [(getattr(run.series[name], against), run.series[name].mean) for run in members]
        drawn[label] = [run.path for run in members]
        envs[label] = printable(env_name(group[0].settings, [run.settings for run in runs]))
        remarks += _repeats(members)
    used = set().union(*drawn.values())
    lacked = " or ".join(dict.fromkeys(chosen))
    remarks += [f"Left out {run.path}, which has no {lacked}." for run in runs if run.path not in used]
    y_label = "return" if is_mixed else _LABELS.get(chosen[0], printable(chosen[0]))
    units = {"updates" if run.counts_updates else _LABELS["env_steps"] for run in runs if run.path in used}
    x_label = " or ".join(sorted(units)) if against == "env_steps" else _LABELS[against]
    return Comparison(groups, x_label, y_label, remarks, drawn, envs)


def settings_of(configs: list[Json]) -> list[dict[str, str]]:
    """Return each config by dotted key, without `tracking`, which has no bearing on a result.

    Runs of older releases get the settings that were added since. That imports torch, so only if keys differ.
    """
    configs = [config | {"tracking": None} for config in configs]
    if len({frozenset(dotted(config)) for config in configs}) > 1:
        from muster.policy.runtime.experiment import complete

        configs = list(map(complete, configs))
    return list(map(dotted, configs))


def env_name(settings: dict[str, str], everyone: list[dict[str, str]]) -> str:
    """Return the env's id, or its factory's name. Two factories of one name, such as partials, get a suffix each."""
    name_key, fingerprint_key = "env.factory.$code", "env.factory.$fingerprint"
    if name_key not in settings:
        return settings.get("env.id.$code", settings.get("env.id", "")).strip('"')
    namesakes = [other for other in everyone if other.get(name_key) == settings[name_key]]
    name, fingerprint = (settings.get(key, "").strip('"') for key in (name_key, fingerprint_key))
    fingerprints = {other.get(fingerprint_key) for other in namesakes} - {None}
    return f"{name} {fingerprint[:8]}" if len(fingerprints) > 1 else name


def _repeats(runs: list[_Run]) -> Iterator[str]:
    firsts: dict[str, _Run] = {}
    for run in runs:
        first = firsts.setdefault(run.seed, run)
        if first is not run:
            yield f"{run.path} has seed {run.seed}, as {first.path} has. Both count."


def _run_folders(path: Path) -> list[Path]:
    """Return the folder itself if it is a run, or else the runs in it, which may stand in folders of seeds."""
    if not path.is_dir():
        raise ConfigError(f"{path} is not a folder. Give a run folder, or a folder of them.")
    if is_run(path):
        return [path]
    if found := sorted(filter(is_run, [*path.glob("*/"), *path.glob("*/seed-*/")])):
        return found
    raise ConfigError(f"{path} holds no run: neither it nor a folder in it has a metrics.jsonl.")


def is_run(path: Path) -> bool:
    """Return whether the folder holds a run. One that has lost a file counts, so that it is reported."""
    folder = RunFolder(path)
    return os.access(folder.metrics, os.F_OK) or all(
        os.access(file, os.F_OK) for file in (folder.config, folder.status)
    )


def _read(path: Path, wanted: tuple[str, ...], seen: set[str]) -> _Run:
    def is_wanted(name: str) -> bool:
        seen.add(name)
        return name in wanted

    folder = RunFolder(path)
    for file in (folder.config, folder.metrics):
        if not file.is_file():
            raise DamagedFile(f"it has no {file.name}.")
    history = History(folder.metrics, _POINTS, is_wanted)
    config = read_json(folder.config)
    while history.advance():
        pass
    return _Run(path, config, history.series(), history.counts_updates)


def _title(run: _Run, all_kinds: list[_Run]) -> str:
    """Return the config's name with the settings that tell it from its namesakes.

    If those are many, its algorithm tells it from them, or else its folder.
    """
    namesakes = [other.settings for other in all_kinds if other.settings.get("name") == run.settings.get("name")]
    telling = [key for key, value in run.settings.items() if any(other.get(key) != value for other in namesakes)]
    name = run.settings.get("name", run.path.name).strip('"')
    if len(telling) > _SETTINGS_IN_A_LABEL:
        algorithms = [other.get("policy.type") for other in namesakes]
        if "policy.type" not in telling or algorithms.count(run.settings["policy.type"]) > 1:
            return f"{name} as in {run.path}"
        telling = ["policy.type"]
    return ", ".join([name, *(f"{key}={run.settings[key]}" for key in telling)])


def _nothing_to_draw(wanted: tuple[str, ...], seen: set[str]) -> str:
    problem = f"No run has a value of {' or '.join(wanted)}."
    if not (names := sorted(seen - {"kind", "seeds", "returns", *wanted})):
        return f"{problem} They have no metrics yet."
    guess = "".join(f" Did you mean {name}?" for name in difflib.get_close_matches(wanted[0], names, 1, 0.8))
    return f"{problem}{guess} --metric takes: {', '.join(names)}."
