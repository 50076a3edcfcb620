"""`muster compare`: the statistics of Agarwal et al. 2021, "Deep RL at the edge of the statistical precipice"."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from muster.coordinator.records.history import parse_row
from muster.core.config.code import Json
from muster.core.data.folder import RunFolder, read_json
from muster.core.system.errors import ConfigError, DamagedFile
from muster.entry.launch.request import has_finished
from muster.entry.terminal.display import table_text
from muster.entry.tools.comparison import compare

ENOUGH_SEEDS = 5
"""The fewest seeds that get an interval. With fewer, a bootstrap interval is far too narrow."""
_RESAMPLES = 5000
_CLEAR = "a clear difference"
_TITLES = ("rank", "group", "runs", "interquartile mean", "95% interval", "chance to beat the next", "clearly beats")

Scores = NDArray[np.float64]


def interquartile_mean(scores: Scores) -> Scores:
    """Return the mean along the last axis, without the lowest and the highest quarter, each rounded down."""
    count = scores.shape[-1]
    return np.asarray(np.sort(scores)[..., count // 4 : count - count // 4].mean(-1))


def chance_of_beating(first: Scores, second: Scores) -> Scores:
    """Return the probability that a run of the first group scores above a run of the second. A tie counts half."""
    signs = [np.sign(first - second[..., [at]]) for at in range(second.shape[-1])]
    return np.asarray(np.mean(signs, (0, -1)) / 2 + 0.5)


def interval(statistic: Any, *groups: Scores) -> list[float] | None:
    """Return the statistic's 95% interval by the percentile bootstrap, or None if a group has too few seeds."""
    if min(map(len, groups)) < ENOUGH_SEEDS:
        return None
    generator = np.random.default_rng(0)
    resampled = [generator.choice(scores, (_RESAMPLES, len(scores))) for scores in groups]
    return [float(end) for end in np.percentile(statistic(*resampled), [2.5, 97.5])]


def rank(paths: list[Path], metric: str | None) -> Json:
    """Return what `muster compare --json` prints. Groups are ranked and paired only with others of their env."""
    comparison = compare(paths, metric and metric.removeprefix("-"), "env_steps")
    remarks = list(comparison.remarks)
    by_env: dict[str, dict[Path, str]] = defaultdict(dict)
    for label, folders in comparison.folders.items():
        for path in folders:
            if problem := _why_unranked(RunFolder(path)):
                remarks.append(f"Left out {path}, which {problem}")
            else:
                by_env[comparison.envs[label]][path] = label.removesuffix(f" ({len(folders)} runs)")
    if not by_env:
        raise ConfigError("\n".join(["No run can be ranked.", *remarks]))

    groups: list[Json] = []
    pairs: list[Json] = []
    for env, names in by_env.items():
        measure, scores = _scores(list(names), metric)
        remarks += [f"Left out {path}, which has no {measure}." for path in names if path not in scores]
        members: dict[str, dict[Path, float]] = defaultdict(dict)
        for path, score in scores.items():
            members[names[path]][path] = score
        ranked: list[Json] = [_group(name, runs) | {"env": env, "metric": measure} for name, runs in members.items()]
        ranked.sort(key=lambda group: -group["iqm"])
        groups += ranked
        pairs += [_pair(first, second) for first, second in combinations(ranked, 2)]
    measures = "; ".join(dict.fromkeys(group["metric"] for group in groups))
    return {"metric": measures, "groups": groups, "pairs": pairs, "remarks": remarks}


def describe(ranking: Json) -> str:
    """Return a ranking as text, with a table for each env and a row for each group."""
    tables = []
    for env, metric in dict.fromkeys((group["env"], group["metric"]) for group in ranking["groups"]):
        groups = [group for group in ranking["groups"] if group["env"] == env]
        pairs = {(pair["first"], pair["second"]): pair for pair in ranking["pairs"] if pair["env"] == env}
        names = [group["name"] for group in groups]
        rows = [
            [
                *(place, group["name"], len(group["runs"]), f"{group['iqm']:,.5g}", _span(group["interval"], ",.5g")),
                _chance(pairs[group["name"], names[place]]) if place < len(names) else "-",
                _clearly_beaten(group["name"], names, pairs) if group["interval"] else "-",
            ]
            for place, group in enumerate(groups, 1)
        ]
        tables.append(f"Each run's {metric}, on {env}:\n{table_text(_TITLES, rows)}")
    lines = ["\n\n".join(tables)]
    if any(group["interval"] is None for group in ranking["groups"]):
        lines.append(f"An interval takes {ENOUGH_SEEDS} seeds or more, as from: muster run CONFIG --seeds 0,1,2,3,4")
    return "\n".join(lines + ranking["remarks"])


def _chance(pair: Json) -> str:
    return f"{pair['probability']:.0%}" + (f" ({_span(pair['interval'], '.0%')})" if pair["interval"] else "")


def _clearly_beaten(name: str, names: list[str], pairs: dict[tuple[str, str], Json]) -> str:
    """Return the ranks of the groups that this one clearly beats, as in "2, 4-12"."""
    spans: list[list[int]] = []
    for place, other in enumerate(names, 1):
        pair = pairs.get((name, other)) or pairs.get((other, name))
        if pair and pair["verdict"] == _CLEAR and (pair["probability"] > 0.5) == (pair["first"] == name):
            if spans and spans[-1][-1] == place - 1:
                spans[-1][1:] = [place]
            else:
                spans.append([place])
    return ", ".join("-".join(map(str, span)) for span in spans) or "none"


def _span(ends: list[float] | None, form: str) -> str:
    return "too few seeds" if ends is None else f"{ends[0]:{form}} to {ends[1]:{form}}"


def _why_unranked(folder: RunFolder) -> str | None:
    try:
        summary = read_json(folder.summary)
    except DamagedFile as error:
        return f"cannot be read: {error}"
    if summary.get("meets_constraints") is False:
        return "has no policy that meets policy.constraints."
    return None if has_finished(folder) else "has not run to its end."


def _group(name: str, runs: dict[Path, float]) -> Json:
    scores = np.array(list(runs.values()), float)
    return {
        "name": name,
        "runs": list(map(str, runs)),
        "scores": scores.tolist(),
        "iqm": float(interquartile_mean(scores)),
        "interval": interval(interquartile_mean, scores),
    }


def _pair(first: Json, second: Json) -> Json:
    scores = np.array(first["scores"]), np.array(second["scores"])
    ends = interval(chance_of_beating, *scores)
    if ends is None:
        verdict = "too few seeds to tell"
    else:
        verdict = "no clear difference" if ends[0] <= 0.5 <= ends[1] else _CLEAR
    return {
        "env": first["env"],
        "first": first["name"],
        "second": second["name"],
        "probability": float(chance_of_beating(*scores)),
        "interval": ends,
        "verdict": verdict,
    }


def _scores(paths: list[Path], metric: str | None) -> tuple[str, dict[Path, float]]:
    """Return the first measure that all runs have, or else the one that most have, with the runs' values of it."""
    tried = []
    for measure, values in _measures(list(map(RunFolder, paths)), metric):
        found = {path: value for path, value in zip(paths, values, strict=True) if isinstance(value, float | int)}
        tried.append((measure, found))
        if len(found) == len(paths):
            break
    return max(tried, key=lambda each: len(each[1]))


def _measures(folders: list[RunFolder], metric: str | None) -> Iterator[tuple[str, list[Any]]]:
    """Yield ways to score the runs, the soundest first. The best evaluation is not one: it is a maximum over noise."""
    if metric is None:
        summaries = [read_json(folder.summary) for folder in folders]
        names = {str(summary.get("eval_score", "eval_return")) for summary in summaries}
        key, name = ("final_eval_score", min(names)) if len(names) == 1 else ("final_eval_return", "eval_return")
        yield f"final evaluation, {name}", [summary.get(key) for summary in summaries]
    for name in ("eval_return", "episode_return") if metric is None else (metric,):
        yield f"last {name}", [_last_value(folder, name) for folder in folders]


def _last_value(folder: RunFolder, name: str) -> float | None:
    """Return the last value of a metric, negated if its name has a leading "-"."""
    sign, name = -1 if name.startswith("-") else 1, name.removeprefix("-")
    rows = map(parse_row, reversed(folder.metrics.read_bytes().splitlines()))
    return next((sign * row[name] for row in rows if isinstance(row.get(name), float | int)), None)
