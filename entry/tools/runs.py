"""`muster runs`: a row for each run under a folder."""

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from muster.core.config.code import Json
from muster.core.data.folder import RunFolder, read_json, read_record
from muster.core.protocol.status import Status, Summary
from muster.core.system.errors import ConfigError, DamagedFile, MusterError
from muster.entry.launch.remote import STALE_SECONDS, folder_status
from muster.entry.terminal.display import table_text
from muster.entry.tools.comparison import env_name, is_run, settings_of

_SHOWN_SETTINGS, _SHOWN_CHARACTERS = 6, 60
_HAVE_COLUMNS = ("name", "env.id", "env.factory", "policy.type")
_SCORE_REMARKS = {"best evaluation": " (best seen)", "training": " (training)"}


def list_runs(root: Path) -> list[Json]:
    """Return what `muster runs --json` prints. A damaged run has a row too, with whatever can still be read."""
    if not root.is_dir():
        raise ConfigError(f"{root} is not a folder. Give the one that holds your runs.")
    rows, configs = [], []
    for folder in _folders(root):
        rows.append(row := _progress(folder))
        try:
            configs.append((row, _config_of(folder)))
        except DamagedFile as error:
            row["problems"].append(str(error))
    everyone = settings_of([config for _, config in configs])
    for (row, config), settings in zip(configs, everyone, strict=True):
        algorithm = config["policy"].get("type")
        row["algorithm"] = algorithm.get("$code") if isinstance(algorithm, dict) else algorithm
        row["env"] = env_name(settings, everyone).removeprefix("null") or None
    differences = _differences(everyone, [str(row["algorithm"]) for row, _ in configs])
    for (row, _), own in zip(configs, differences, strict=True):
        row["settings"] = own
    return rows


def describe(rows: list[Json], root: Path) -> str:
    if not rows:
        return f"There are no runs in {root}."
    table = table_text(["run", "state", "env", "algorithm", "env steps", "score", "differs in"], map(_cells, rows))
    return "\n".join([table, *(problem for row in rows for problem in row["problems"])])


def _folders(root: Path) -> Iterator[RunFolder]:
    """Yield the runs at any depth, in the order of their names. Links are followed, but to no folder twice."""
    seen = set()
    for parent, children, _ in os.walk(root, followlinks=True):
        path = Path(parent)
        is_new = path.resolve() not in seen
        seen.add(path.resolve())
        if is_new and is_run(path):
            yield RunFolder(path)
            children.clear()
        children[:] = sorted((name for name in children if is_new), key=_in_natural_order)


def _in_natural_order(name: str) -> tuple[str, int, str]:
    """A sort key by which trial-10 follows trial-9."""
    return name.rstrip("0123456789"), len(name), name


def _config_of(folder: RunFolder) -> Json:
    config = read_json(folder.config)
    if not isinstance(config.get("policy"), dict):
        raise DamagedFile(f"{folder.config} is {'damaged: it has no policy' if folder.config.exists() else 'missing'}.")
    return config


def _progress(folder: RunFolder) -> Json:
    """Return a run's row, without what its config adds."""
    blank = dict.fromkeys(("stop_reason", "env", "algorithm", "env_steps", "updates", "score", "metric", "score_from"))
    row: Json = {"dir": str(folder.path), "state": "damaged", **blank, "settings": {}, "problems": []}
    row["meets_constraints"] = None
    status: Status | None = None
    summary: Summary | None = None
    try:
        if folder.summary.exists():
            summary = read_record(folder.summary, Summary)
    except (MusterError, OSError) as error:
        row["problems"].append(str(error))
    try:
        status = _status(folder)
    except (MusterError, OSError) as error:
        row["problems"].append(str(error))
    if (known := summary or status) is None:
        return row
    if summary is None and status is not None and status.phase != "ended":
        row["state"] = status.state
    else:
        row["state"] = known.stop_reason if known.stop_reason in ("interrupted", "failed") else "finished"
    scores = [
        (known.final_eval_score, known.eval_score, "final evaluation"),
        (known.best_eval_score, known.eval_score, "best evaluation"),
        (known.best_eval_return, "eval_return", "best evaluation"),
        (status and status.episode_return, "episode_return", "training"),
    ]
    row["score"], row["metric"], row["score_from"] = next((each for each in scores if each[0] is not None), [None] * 3)
    row["meets_constraints"] = summary and summary.meets_constraints
    return row | {"stop_reason": known.stop_reason, "env_steps": known.env_steps, "updates": known.updates}


def _status(folder: RunFolder) -> Status:
    """Return the run's status. Only a coordinator that has written lately is asked, so that no dead one is awaited."""
    last = read_record(folder.status, Status)
    if time.time() - folder.status.stat().st_mtime > STALE_SECONDS:
        return last.model_copy(update={"state": "not answering"})
    with suppress(MusterError):  # as for another user's run, whose token is not ours to read
        return folder_status(folder.path)[0]
    return last


def _differences(everyone: list[dict[str, str]], algorithms: list[str]) -> Iterator[Json]:
    """Yield the settings of each run that some other run does not share, the rarest value first.

    Each algorithm has its own keys and defaults, so those of `policy` are compared only within one algorithm.
    """
    counts: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    peers = Counter(algorithms) + Counter({"": len(algorithms)})
    for settings, algorithm in zip(everyone, algorithms, strict=True):
        for key, value in settings.items():
            counts[key, algorithm if key.startswith("policy.") else ""][value] += 1
    for settings, algorithm in zip(everyone, algorithms, strict=True):
        shares = {}
        for key, value in settings.items():
            among = algorithm if key.startswith("policy.") else ""
            if counts[key, among][value] < peers[among] and key.partition(".$")[0] not in _HAVE_COLUMNS:
                shares[key] = counts[key, among][value] / peers[among]
        yield {key: json.loads(settings[key]) for key in sorted(shares, key=shares.__getitem__)}


def _cells(row: Json) -> list[str]:
    steps = score = "-"
    if row["env_steps"] is not None:
        steps = f"{row['updates']:,} updates" if row["updates"] and not row["env_steps"] else f"{row['env_steps']:,}"
    if row["score"] is not None:
        metric = "" if row["metric"] in ("eval_return", "episode_return") else f" {row['metric']}"
        score = f"{row['score']:,.5g}{metric}{_SCORE_REMARKS.get(row['score_from'], '')}"
        if row["meets_constraints"] is False:
            score += " (breaks a limit)"
    given = {key: json.dumps(value, ensure_ascii=False) for key, value in row["settings"].items()}
    shown = [f"{key}={text:.{_SHOWN_CHARACTERS}}" for key, text in given.items()][:_SHOWN_SETTINGS]
    more = f" and {len(given) - len(shown)} more" if len(given) > len(shown) else ""
    cells = [row["dir"], row["state"], row["env"] or "-", row["algorithm"] or "-", steps, score, " ".join(shown) + more]
    return [str(cell).replace("\n", " ") for cell in cells]
