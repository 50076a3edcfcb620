"""`muster compare`: the statistics of Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice"."""

from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.coordinator.records.history import parse_row
from muster.core.config.code import Json
from muster.core.data.folder import RunFolder, read_json
from muster.core.system.errors import ConfigError
from muster.entry.launch.request import has_finished
from muster.entry.terminal.display import table_text
from muster.entry.tools.comparison import compare

ENOUGH_SEEDS = 5
"""With fewer, a bootstrap interval is far too narrow."""
_RESAMPLES = 5000

Scores = NDArray[np.float64]


def interquartile_mean(scores: Scores) -> Scores:
    """Along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(-1))


def chance_of_beating(first: Scores, second: Scores) -> Scores:
    """That a run of the first scores above one of the second. A tie counts half."""
    return np.asarray(
        np.mean([np.sign(first - second[..., [at]]) for at in range(second.shape[-1])], (0, -1)) / 2 + 0.5
    )


def interval(statistic: Any, *groups: Scores) -> list[float] | None:
    """95%, by the percentile bootstrap."""
    if min(map(len, groups)) < ENOUGH_SEEDS:
        return None
    generator = np.random.default_rng(0)
    resampled = [generator.choice(scores, (_RESAMPLES, len(scores))) for scores in groups]
    return [float(end) for end in np.percentile(statistic(*resampled), [2.5, 97.5])]


def rank(paths: list[Path], metric: str | None) -> Json:
    comparison = compare(paths, metric, "env_steps")
    remarks, groups = list(comparison.remarks), {}
    for label, folders in comparison.folders.items():
        remarks += [
            f"Left out {path}, which has not run to its end." for path in folders if not has_finished(RunFolder(path))
        ]
        if finished := [folder for folder in map(RunFolder, folders) if has_finished(folder)]:
            groups[label.removesuffix(f" ({len(folders)} runs)")] = finished
    if not groups:
        raise ConfigError("\n".join(["No run has ended, so there is nothing to compare.", *remarks]))
    measure, by_run = _scores([folder for folders in groups.values() for folder in folders], metric)
    scores = {label: np.array([by_run[folder] for folder in folders], float) for label, folders in groups.items()}
    order = sorted(scores, key=lambda label: -interquartile_mean(scores[label]))
    return {
        "metric": measure,
        "groups": [
            {
                "name": label,
                "runs": [str(folder.path) for folder in groups[label]],
                "scores": scores[label].tolist(),
                "iqm": float(interquartile_mean(scores[label])),
                "interval": interval(interquartile_mean, scores[label]),
            }
            for label in order
        ],
        "pairs": [_pair(first, second, scores) for first, second in combinations(order, 2)],
        "remarks": remarks,
    }


def describe(ranking: Json) -> str:
    def span(ends: list[float] | None, form: str) -> str:
        return "too few seeds" if ends is None else f"{ends[0]:{form}} to {ends[1]:{form}}"

    rows = [
        [each["name"], len(each["runs"]), f"{each['iqm']:,.5g}", span(each["interval"], ",.5g")]
        for each in ranking["groups"]
    ]
    lines = [
        f"Each run's {ranking['metric']}:",
        table_text(["group", "runs", "interquartile mean", "95% interval"], rows),
    ]
    for pair in ranking["pairs"]:
        ends = f" ({span(pair['interval'], '.0%')})" * bool(pair["interval"])
        lines.append("{first} beats {second} in {probability:.0%} of pairs of runs{0}: {verdict}.".format(ends, **pair))
    if any(each["interval"] is None for each in ranking["groups"]):
        lines.append(f"An interval takes {ENOUGH_SEEDS} seeds or more, as from: muster run CONFIG --seeds 0,1,2,3,4")
    return "\n".join(lines + ranking["remarks"])


def _pair(first: str, second: str, scores: dict[str, Scores]) -> Json:
    ends = interval(chance_of_beating, scores[first], scores[second])
    verdict = (
        "too few seeds to tell"
        if not ends
        else "no clear difference"
        if ends[0] <= 0.5 <= ends[1]
        else "a clear difference"
    )
    probability = float(chance_of_beating(scores[first], scores[second]))
    return {"first": first, "second": second, "probability": probability, "interval": ends, "verdict": verdict}


def _scores(folders: list[RunFolder], metric: str | None) -> tuple[str, dict[RunFolder, float]]:
    """The first measure that all runs have. Their best evaluations would be maxima over noise."""
    summaries = {folder: read_json(folder.summary) for folder in folders}
    names = {summary.get("eval_score", "eval_return") for summary in summaries.values()}
    key, name = ("final_eval_score", min(names)) if len(names) == 1 else ("final_eval_return", "eval_return")
    if metric is None and all(summary.get(key) is not None for summary in summaries.values()):
        return f"final evaluation, {name}", {folder: summary[key] for folder, summary in summaries.items()}
    for name in ("eval_return", "episode_return") if metric is None else (metric,):
        if None not in (last := {folder: _last_value(folder, name) for folder in folders}).values():
            return f"last {name}", {folder: value or 0.0 for folder, value in last.items()}
    raise ConfigError(f"Not all of the runs have a value of {name}. Name a --metric that they share.")


def _last_value(folder: RunFolder, name: str) -> float | None:
    rows = map(parse_row, reversed(folder.metrics.read_bytes().splitlines()))
    return next((row[name] for row in rows if isinstance(row.get(name), float | int)), None)
