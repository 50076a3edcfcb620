"""A run in MLflow. Its tags say which run of Muster's it is, and how many lines of `metrics.jsonl` it has."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import mlflow
from mlflow.entities import Metric, Param, RunTag
from sqlalchemy import URL, make_url

from muster.coordinator.tracking.contract import BATCH_ROWS, Assignment, Json, Point
from muster.core.config.dotted import dotted
from muster.core.system.errors import MusterError

_RUN, _LINES = "muster.run", "muster.lines"
_STATES = {"failed": "FAILED", "interrupted": "KILLED"}
_NAME_LENGTH, _VALUE_LENGTH = 250, 6000


class MlflowRun:
    def __init__(self, assignment: Assignment) -> None:
        os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"  # a repeated request may double rows; a new sender does not
        keywords = {key: value for key, value in assignment.keywords.items() if value is not None}
        _make_database(mlflow.get_tracking_uri())
        self._client, self._axis = mlflow.MlflowClient(), assignment.axis
        if given := keywords.get("run_id", os.environ.get("MLFLOW_RUN_ID")):
            if self._client.get_run(given).data.tags.get(_RUN, assignment.run) != assignment.run:
                raise MusterError(f"{given} is another run's. Leave out the run_id, and each run gets its own.")
        else:
            experiments = [str(keywords["experiment_id"])] if "experiment_id" in keywords else None
            found = mlflow.search_runs(experiments, f"tags.`{_RUN}` = '{assignment.run}'", output_format="list")
            keywords = ({"run_id": found[0].info.run_id} if found else {"run_name": assignment.name}) | keywords
        run = mlflow.start_run(**keywords | {"tags": keywords.get("tags", {}) | {_RUN: assignment.run}})
        self._id, self._start_ms = run.info.run_id, run.info.start_time
        self.address = f"run {self._id} at {mlflow.get_tracking_uri()}"
        self.lines = int(run.data.tags.get(_LINES, 0))
        self._known = set(run.data.metrics)
        self._log_config(assignment.config, run.data.params, run.data.tags)

    def log(self, points: list[Point]) -> None:
        metrics = [metric for point in points for metric in self._metrics_of(point)]
        if points[0].line < self.lines + BATCH_ROWS:  # the sender before may have been cut off in these lines
            metrics = self._without_stored(metrics)
        self._client.log_batch(self._id, metrics, synchronous=True)
        self._client.set_tag(self._id, _LINES, points[-1].line + 1, synchronous=True)

    def finish(self, summary: Json) -> None:
        numbers = {f"summary/{key}": value for key, value in summary.items() if type(value) in (int, float)}
        metrics = self._metrics_of(Point(0, summary[self._axis], summary["seconds"], numbers))
        texts = {f"summary/{key}": json.dumps(value) for key, value in summary.items()}
        tags = [RunTag(name, _value(text)) for name, text in texts.items()]
        self._client.log_batch(self._id, self._without_stored(metrics), tags=tags, synchronous=True)
        mlflow.end_run(_STATES.get(summary["stop_reason"], "FINISHED"))

    def _log_config(self, config: Json, stored: dict[str, str], tags: dict[str, str]) -> None:
        """Store the settings as parameters. MLflow lets none change, so a resume's new value is a tag."""
        settings = {_legal(key.replace("/", ".")): _value(text) for key, text in dotted(config).items()}
        new = [Param(key, value) for key, value in settings.items() if key not in stored]
        changed = [
            RunTag(_legal(f"resumed/{key}"), value)
            for key, value in settings.items()
            if key in stored and tags.get(f"resumed/{key}", stored[key]) != value
        ]
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def _metrics_of(self, point: Point) -> list[Metric]:
        time_ms = self._start_ms + round(point.seconds * 1000)
        return [Metric(_legal(name), float(value), time_ms, point.step) for name, value in point.values.items()]

    def _without_stored(self, metrics: list[Metric]) -> list[Metric]:
        stored = {
            (name, each.step, each.timestamp)
            for name in {metric.key for metric in metrics} & self._known
            for each in self._client.get_metric_history(self._id, name)
        }
        return [metric for metric in metrics if (metric.key, metric.step, metric.timestamp) not in stored]


def _make_database(uri: str) -> None:
    """Make a missing SQLite store whole. MLflow takes seconds for it, and a kill or a second run would ruin it."""
    if not uri.startswith("sqlite:///"):
        return
    path = Path(make_url(uri).database or "")
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{token_hex(4)}")
        mlflow.MlflowClient(URL.create("sqlite", database=str(draft)).render_as_string())
        with suppress(FileExistsError):
            os.link(draft, path)
        with suppress(PermissionError):  # on Windows, as it is still open
            draft.unlink()


def _legal(name: str) -> str:
    """Return a name that MLflow takes. Its file store makes folders of slashes, so only the first stays one."""
    parts = (part.replace("/", ".") for part in name.split("/", 1))
    escaped = (re.sub(r"[^\w.\- ]|^\.|[. ]$", lambda match: f"_{ord(match[0]):X}", part) or "_" for part in parts)
    return "/".join(escaped)[:_NAME_LENGTH]


def _value(text: str) -> str:
    """Return JSON text as MLflow is to show it, which for a string is without quotes."""
    return (str(json.loads(text)) if text.startswith('"') else text)[:_VALUE_LENGTH]
