"""`muster episodes`: shows the episodes that a run has kept, as dicts, as a table or as a Minari dataset."""

import csv
import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from muster.core.data.actions import EnvActions
from muster.core.data.archive import Array
from muster.core.data.episodes import Episode, KeptEpisodes
from muster.core.data.experience import Index
from muster.core.data.fragment import End
from muster.core.data.spaces import MASK, Space, Spaces
from muster.core.system.errors import ConfigError
from muster.entry.terminal.display import printable

Row = dict[str, Any]


def as_dicts(kept: KeptEpisodes) -> Iterator[dict[str, Any]]:
    for episode in kept:
        spaces = stored_spaces(kept.index, episode)
        mask = {MASK: episode.observation[MASK]} if spaces.mask_in == "info" else {}
        yield (
            {
                "observation": spaces.nest(episode.observation),
                "action": EnvActions(spaces.action).in_rows(episode.action),
                "reward": episode.reward,
                "info": episode.info,
                "end": episode.end.name.lower(),
                "has_start": episode.has_start,
                "version": episode.version,
            }
            | mask
            | ({"group": episode.group} if episode.group else {})
        )
    if kept.damage:
        warnings.warn(kept.damage, stacklevel=2)


def stored_spaces(index: Index, episode: Episode) -> Spaces:
    """Return the env's spaces, or for observations that were preprocessed, unbounded ones of their shapes."""
    spaces = index.spaces.by_group[episode.group].spaces
    if not index.preprocess:
        return spaces
    parts = {name: _unbounded(part) for name, part in episode.observation.items() if name != MASK}
    routes = {name: spaces.routes[name] for name in parts}
    return spaces.model_copy(update={"observation": parts, "routes": routes})


def _unbounded(part: Array) -> Space:
    if part.dtype.kind in "iu":
        limits = np.iinfo(part.dtype)
        return Space.box(part.shape[1:], max(limits.min, -(2**53)), min(limits.max, 2**53), part.dtype)
    if part.dtype.kind == "b":
        return Space.box(part.shape[1:], 0, 1, bool)
    return Space.box(part.shape[1:], dtype=part.dtype)


def report(
    kept: KeptEpisodes, say: Callable[[str], None], table: Path | None, dataset: Path | None, group: str | None
) -> str:
    """Write the episodes to a CSV `table` and to a `dataset`, or with neither `say` a line for each. Return a total."""
    groups = list(kept.index.spaces.groups)
    if group is not None and group not in groups:
        has = f"Its groups are {', '.join(groups)}" if groups else "It has one agent"
        raise ConfigError(f"--group: the run has no group {group!r}. {has}.")
    if dataset is not None and group is None and len(groups) > 1:
        raise ConfigError(f"A Minari dataset has one agent's spaces. Give --group, as one of {', '.join(groups)}.")
    count = steps = 0
    with ExitStack() as stack:
        write_row = _csv_writer(table, stack) if table else _printer(say)
        add_to_dataset = _dataset_writer(dataset, kept.index, stack) if dataset else None
        for episode in kept:
            if group in (None, episode.group):
                if table or not dataset:
                    write_row(_row(count, episode, kept.index))
                if add_to_dataset:
                    add_to_dataset(episode)
                count += 1
                steps += len(episode.reward)
    total = f"{count:,} episodes of {steps:,} steps in all."
    return f"{total} {_preprocessing(kept.index)}".strip()


def _row(number: int, episode: Episode, index: Index) -> Row:
    row: Row = {"episode": number} | ({"group": episode.group} if episode.group else {})
    row |= {
        "version": episode.version,
        "length": len(episode.reward),
        "return": float(episode.reward.sum(dtype=np.float64)),
        "end": episode.end.name.lower(),
        "has_start": episode.has_start,
    }
    for key in index.info_keys:
        column = episode.info.get(key, np.zeros(0))
        given = column[np.isfinite(column)].tolist()
        row |= {f"sum/{key}": sum(given) if given else "", f"final/{key}": given[-1] if given else ""}
    return row


def _printer(say: Callable[[str], None]) -> Callable[[Row], None]:
    def write(row: Row) -> None:
        cells = [f"{value:.6g}" if isinstance(value, float) else str(value) for value in row.values()]
        lines = [list(row), cells] if row["episode"] == 0 else [cells]
        for line in lines:
            say(printable("  ".join(cell.rjust(max(10, len(name))) for cell, name in zip(line, row, strict=True))))

    return write


def _csv_writer(path: Path, stack: ExitStack) -> Callable[[Row], None]:
    writer = csv.writer(stack.enter_context(path.open("w", newline="", encoding="utf-8")))

    def write(row: Row) -> None:
        if row["episode"] == 0:
            writer.writerow(row)
        if row.get("group", "").startswith(("=", "+", "-", "@", "\t", "\r")):  # a spreadsheet would run it
            row["group"] = f"'{row['group']}"
        writer.writerow(row.values())

    return write


def _dataset_writer(folder: Path, index: Index, stack: ExitStack) -> Callable[[Episode], None]:
    from muster.entry.tools.minari_writer import MinariWriter  # this imports torch
    from muster.learner.minari_reader import PREPROCESS

    writer: MinariWriter | None = None
    marks = {PREPROCESS: json.dumps(index.preprocess)} if index.preprocess else {}

    def add(episode: Episode) -> None:
        nonlocal writer
        spaces = stored_spaces(index, episode)
        if writer is None:
            description = f"The training steps of a Muster run. {_preprocessing(index)}".strip()
            writer = MinariWriter(folder, spaces, description=description, **marks)
            stack.callback(writer.flush)
        actions = EnvActions(spaces.action).in_rows(episode.action)
        has_terminated = episode.end in (End.TERMINATED, End.FAILED)
        writer.add(episode.observation, actions, episode.reward, terminated=has_terminated, info=episode.info)

    return add


def _preprocessing(index: Index) -> str:
    if not index.preprocess:
        return ""
    return f"The observations have been through policy.preprocess={json.dumps(index.preprocess)}."
