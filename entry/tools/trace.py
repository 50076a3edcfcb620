"""`muster eval --trace`: draws one episode over time, with a panel for each signal."""

import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Space, Spaces, path_of
from muster.core.system.errors import MusterError
from muster.entry.tools.plot import STYLE
from muster.entry.tools.recording import Recorded
from muster.policy.runtime.agent import Agent
from muster.policy.settings import PolicySettings

_PANELS_FOR_A_PART, _LINES_FOR_A_PART, _INFO_PANELS = 12, 128, 24
_ROWS = 10


@dataclass
class _Panel:
    title: str
    lines: dict[str, Array]
    """The values at each step, by label. An array of two axes is several lines."""
    is_held: bool = False
    """Whether a value holds from its step to the next, as an action does."""
    limits: list[float] = field(default_factory=list)


def draw(
    episode: Recorded, spaces: Spaces, agent: Agent, settings: PolicySettings, info_log: Path, title: str, output: Path
) -> None:
    panels: list[_Panel] = []
    for name, space in spaces.observation.items():
        label = name if name == "observation" else f"observation {name}"
        panels += _signals(label, space, np.array([each[name] for each in episode.observations]), is_action=False)
    parts = spaces.action.parts or [((), spaces.action)]
    for (route, space), column in zip(parts, episode.action_columns(spaces.action), strict=True):
        panels += _signals(f"action {path_of(route)}" if route else "action", space, column, is_action=True)
    panels.append(_Panel("reward", {"": np.array(episode.rewards)}, is_held=True))
    panels += _value(episode, spaces, agent, settings)
    panels += _info(info_log, len(episode.rewards) - (episode.end == "failed"), settings.constraints)
    with matplotlib.rc_context(STYLE):
        columns = math.ceil(len(panels) / _ROWS)
        rows = math.ceil(len(panels) / columns)
        figure = Figure(figsize=(max(8, 6 * columns), 0.6 + 1.25 * rows), layout="constrained")
        figure.suptitle(title)
        grid = figure.subplots(rows, columns, sharex=True, squeeze=False).T.ravel()
        for index, (axes, panel) in enumerate(zip(grid, panels, strict=False)):
            _plot(axes, panel)
            if episode.end in ("failed", "lost"):
                axes.axvspan(len(episode.actions) - 1, len(episode.actions), color="tab:red", alpha=0.25, linewidth=0)
            if index % rows == rows - 1 or index == len(panels) - 1:
                axes.set_xlabel("step")
                axes.tick_params(labelbottom=True)
        for axes in grid[len(panels) :]:
            axes.remove()
        figure.savefig(output, dpi=120)


def _plot(axes: Axes, panel: _Panel) -> None:
    for label, given in panel.lines.items():
        values = given.astype(float)
        if panel.is_held:
            values = np.concatenate([values, values[-1:]])
        axes.plot(values, drawstyle="steps-post" if panel.is_held else "default", linewidth=1.2, label=label)
    for limit in panel.limits:
        axes.axhline(limit, color="0.4", linestyle="--", linewidth=0.8)
    if len(panel.lines) > 1:
        axes.legend(fontsize="small", frameon=False, ncols=2)
    axes.set_title(panel.title, loc="left", fontsize="medium")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, steps=[1, 2, 5, 10]))


def _signals(name: str, space: Space, values: Array, *, is_action: bool) -> Iterator[_Panel]:
    """Yield a panel for each entry of a part, since their units differ, or one for all if there are many."""
    values = values.reshape(len(values), space.size)
    if space.size > _LINES_FOR_A_PART:
        summary = {"lowest": values.min(1), "mean": values.mean(1), "highest": values.max(1)}
        yield _Panel(f"{name}, over its {space.size:,} entries", summary, is_action)
    elif space.size > _PANELS_FOR_A_PART:
        yield _Panel(f"{name}, all {space.size} entries", {"": values}, is_action)
    else:
        for at, bounds in enumerate(np.reshape(space.bounds, (2, -1)).T):
            limits = [bound for bound in bounds if np.isfinite(bound)] if is_action else []
            yield _Panel(f"{name}[{at}]" if space.size > 1 else name, {"": values[:, at]}, is_action, limits)


def _value(episode: Recorded, spaces: Spaces, agent: Agent, settings: PolicySettings) -> Iterator[_Panel]:
    """Yield the critic's estimates beside the discounted return that followed, if the policy has a critic."""
    values = []
    for parts in episode.observations[: len(episode.actions)]:
        observation, mask = spaces.nest(parts), parts[MASK] if spaces.mask_in == "info" else None
        try:
            values.append(agent.value(observation, mask))
        except MusterError:
            return
        agent.act(observation, action_mask=mask)  # which moves its memory on
    lines = {"critic": np.array(values)}
    if settings.constraints:
        yield _Panel("value, of the rewards as charged and scaled for their costs", lines, is_held=True)
        return
    if hasattr(settings, "gamma"):
        returns = np.array(episode.rewards)
        for step in reversed(range(len(returns) - 1)):
            returns[step] += settings.gamma * returns[step + 1]
        lines["discounted rewards to the end"] = returns
    yield _Panel("value", lines, is_held=True)


def _info(log: Path, steps: int, constraints: Mapping[str, float]) -> Iterator[_Panel]:
    """Yield a panel for each number in `info`, and for each constraint one of its running sum against the limit."""
    lines = log.read_text("utf-8").splitlines() if log.exists() else []
    by_step: dict[int, Any] = dict(map(json.loads, lines))  # a later try at the episode replaces an earlier one
    infos = [by_step.get(step + 1, {}) for step in range(steps)]
    keys = list(dict.fromkeys([*constraints, *(key for info in infos for key in info)]))
    for key in keys[:_INFO_PANELS]:
        values = np.array([info.get(key, np.nan) for info in infos])
        yield _Panel(f"info: {key}", {"": values}, is_held=True)
        if key in constraints:
            sums = np.cumsum([0, *np.nan_to_num(values)])
            yield _Panel(f"sum of {key}, and the limit on its mean", {"": sums}, limits=[constraints[key]])
