"""Draws a sweep's scores against each of its parameters."""

import math
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from muster.core.config.code import Json, strip_code
from muster.core.config.sweep import Range
from muster.entry.tools.plot import STYLE

_MARKS = {"complete": ("o", "complete"), "pruned": ("x", "pruned, at its last evaluation")}


def draw_trials(results: Json, dimensions: dict[str, list[Any] | Range], output: Path) -> None:
    columns = min(4, len(dimensions))
    rows = math.ceil(len(dimensions) / columns)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(0.8 + 3.2 * columns, 0.5 + 3 * rows), dpi=120, layout="constrained")
        for index, (key, dimension) in enumerate(dimensions.items()):
            y_label = results["metric"] if index % columns == 0 else ""
            axes = figure.add_subplot(rows, columns, index + 1, xlabel=key, ylabel=y_label)
            choices = None if isinstance(dimension, Range) else [strip_code({key: each})[key] for each in dimension]
            for state, (marker, label) in _MARKS.items():
                trials = [each for each in results["trials"] if each["state"] == state and each["score"] is not None]
                places = [choices.index(each["values"][key]) if choices else each["values"][key] for each in trials]
                axes.scatter(places, [each["score"] for each in trials], marker=marker, label=None if index else label)
            if choices:
                axes.set_xticks(range(len(choices)), [f"{choice!s:.20}" for choice in choices], rotation=20)
            elif isinstance(dimension, Range) and dimension.log:
                axes.set_xscale("log")
                axes.xaxis.set(major_formatter="{x:g}", minor_formatter="")
        figure.legend(loc="outside lower left", ncols=2, frameon=False)
        figure.savefig(output)
