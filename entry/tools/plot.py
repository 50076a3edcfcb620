"""Draws labelled groups of curves into an image file, each group as one line with a band."""

import itertools
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from numpy.typing import NDArray

from muster.entry.tools.comparison import Curve

SUFFIXES = (".png", ".svg", ".pdf")

Points = NDArray[np.float64]
"""An array with a row of rising x, then rows of y."""

_LINE_STYLES = ("-", "--", ":", "-.")
_LABEL_WIDTH = 90
STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # labels are users' text
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
}


def draw(
    groups: Mapping[str, Sequence[Curve]],
    output: Path,
    x_label: str,
    y_label: str,
    envs: Mapping[str, str] | None = None,
) -> None:
    """Draw each group's mean as a line, in a band from its lowest curve to its highest, on a chart for its env.

    Line and band end with the shortest curve, as a mean of the rest would jump. Longer curves go on as thin lines.
    """
    envs = envs or dict.fromkeys(groups, "")
    titles = list(dict.fromkeys(envs.values()))
    labels = [textwrap.fill(label, _LABEL_WIDTH) for label in groups]
    legend_inches = 0.22 * sum(label.count("\n") + 1 for label in labels)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 1.5 + 3 * len(titles) + legend_inches), dpi=150, layout="constrained")
        charts = {}
        for index, title in enumerate(titles, 1):
            charts[title] = axes = figure.add_subplot(len(titles), 1, index, xlabel=x_label, ylabel=y_label)
            axes.set_title(title if len(titles) > 1 else "")
            axes.xaxis.set_major_formatter(lambda x, _: EngFormatter(sep="")(x) if abs(x) >= 1000 else f"{x:g}")
        styles = itertools.cycle(itertools.product(_LINE_STYLES, range(10)))
        lines = [
            _draw_group(charts[envs[label]], list(map(_in_order, curves)), f"C{color}", style)
            for (label, curves), (style, color) in zip(groups.items(), styles, strict=False)
        ]
        figure.legend(lines, labels, loc="outside lower left", frameon=False)
        figure.savefig(output)


def band(curves: Sequence[Points]) -> Points:
    """Return rows of x and of the mean, lowest and highest y, over the stretch of x that all curves cover."""
    start, end = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x[(start <= x) & (x <= end)] for x, _ in curves]))
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    return np.array([grid, values.mean(axis=0), values.min(axis=0), values.max(axis=0)])


def _draw_group(axes: Axes, curves: list[Points], color: str, style: str) -> Line2D:
    grid, mean, low, high = band(curves)
    axes.fill_between(grid, low, high, color=color, alpha=0.18, linewidth=0)
    for x, y in curves:
        parts = [np.r_[x[x < grid[0]], grid[0]], np.r_[grid[-1], x[x > grid[-1]]]] if grid.size else [x]
        for part in parts:
            axes.plot(part, np.interp(part, x, y), color=color, alpha=0.5, linewidth=0.8, marker=_marker(x))
    return axes.plot(grid, mean, color=color, linestyle=style, linewidth=2, marker=_marker(grid))[0]


def _in_order(curve: Curve) -> Points:
    points = np.array(curve, float)
    return points[:, np.argsort(points[0], kind="stable")]


def _marker(x: Points) -> str:
    """Return a dot for a curve of one point, which a line would not show."""
    return "o" if x.size == 1 else ""
