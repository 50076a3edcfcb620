"""`tracking`, with the real libraries: W&B offline or against a server on loopback, and MLflow with a local store."""

import inspect
import json
import os
import socket
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from muster.coordinator.tracking import trackers
from muster.coordinator.tracking.contract import Assignment
from muster.coordinator.tracking.sender import Order, send
from muster.core.config.tracking import KEYWORDS
from muster.entry import ConfigError, MusterError, train
from muster.policy.runtime.experiment import Experiment
from tests.support.hosting import small_config
from tests.support.runs import metrics
from tests.support.trackers import WandbServer, environment, offline_records, values_of

KEY = "0123456789abcdef" * 2 + "01234567"
SUMMARY = dict(stop_reason="env_steps", env_steps=9, seconds=1.5, error=None)


@pytest.fixture(autouse=True)
def stays_here(tmp_path):
    with patch.dict(os.environ, environment(tmp_path) | {"WANDB_API_KEY": KEY}), patch("sys.stderr", sys.stderr):
        yield


@pytest.fixture
def mlflow():
    mlflow = pytest.importorskip("mlflow")
    yield mlflow
    mlflow.end_run()


@pytest.fixture
def server():
    """Ask for it before `wandb`, whose teardown waits for it."""
    with WandbServer() as server:
        yield server
        server.shutdown()


@pytest.fixture
def wandb():
    wandb = pytest.importorskip("wandb")
    yield wandb
    wandb.finish()
    wandb.teardown()


def tracked(tracking):
    policy = dict(eval=dict(every_steps=64, episodes=1))
    return small_config(dict(id="CartPole-v1"), policy, env_steps=256) | dict(tracking=tracking)


def history(mlflow, name):
    (run,) = mlflow.search_runs(output_format="list")
    return [(each.step, each.value) for each in mlflow.MlflowClient().get_metric_history(run.info.run_id, name)]


def assignment(rows, **changes):
    """Writes that many rows, of which every other is an evaluation that is behind in env steps."""
    folder = Path("pole", "seed-0").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    odd = {"info/a": 1, "info/a/b": 2, "info/x<1": 3, "info/x>1": 4, "info/..": 5}
    lines = [dict(kind=("learn", "eval")[n % 2], env_steps=n - n % 2 * 3 + 2, seconds=n, n=n) for n in range(rows)]
    lines[0] |= odd
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return Assignment(**dict(keywords={}, config=dict(seed=0), folder=folder, run="abc", axis="env_steps") | changes)


def send_all(kind, assignment):
    size = (assignment.folder / "metrics.jsonl").stat().st_size
    orders = iter([Order(size=size - 3, summary=None)] * 3)  # the last line is cut at first
    send(run := kind(assignment), assignment, lambda _: next(orders, Order(size=size, summary=SUMMARY)))
    return run


def test_a_run_sends_its_rows_config_and_summary_to_both_and_stores_no_key(mlflow, wandb):
    config = tracked(dict(wandb=dict(project="p", tags=("env:pole",)), mlflow=dict(tags=dict(team="a:b"))))
    summary, folder = train(config, dir="run", serial=True), Path("run")
    scores = [(row["env_steps"], row["eval_return"]) for row in metrics(folder, "eval")]
    waits = [(row["env_steps"], row["seconds/learner/learning"]) for row in metrics(folder, "learn")]

    (run,) = mlflow.search_runs(output_format="list")
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("run", "FINISHED", "a:b")
    assert len(scores) > 1 and history(mlflow, "eval/eval_return") == scores
    assert history(mlflow, "seconds/learner.learning") == waits and run.data.params["env.id"] == "CartPole-v1"
    assert "mlflow.source.git.commit" not in run.data.tags
    assert run.data.metrics["summary/final_eval_return"] == summary["final_eval_return"]

    records = list(offline_records(folder))
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    for name, expected in {"eval/eval_return": scores, "seconds/learner/learning": waits}.items():
        assert [(row["env_steps"], row[name]) for row in rows if name in row] == expected
    assert values_of(item for record in records for item in record.config.update)["env"]["id"] == "CartPole-v1"
    assert values_of(item for record in records for item in record.summary.update)["stop_reason"] == "env_steps"
    assert [(each.run.project, *each.run.tags) for each in records if each.HasField("run")] == [("p", "env:pole")]
    assert not [path for path in Path().rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


def test_a_tracker_that_hangs_and_one_that_fails_cost_the_run_nothing_but_a_notice(mlflow, wandb, monkeypatch):
    monkeypatch.setattr(trackers, "SILENCE_SECONDS", 0.2)
    monkeypatch.setattr(trackers.Tracker, "_activity", lambda self: self._name == "wandb" and object())
    monkeypatch.setenv("WANDB_DEBUG_KEY", "misspelt")
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        summary = train(tracked(dict(mlflow={}, wandb=dict(mode="misspelt"))), dir="run", serial=True)
    said = "\n".join(notice["text"] for notice in json.loads(Path("run/status.json").read_text())["notices"])
    assert summary["stop_reason"] == "env_steps" and "tracking.mlflow: it lacks the end of this run. It took" in said
    assert "tracking.wandb: it lacks the end" in said and "'***'" in said and "misspelt" not in said


def test_mlflow_goes_on_where_a_sender_was_cut_off_in_a_batch(mlflow):
    from muster.coordinator.tracking.mlflow_run import MlflowRun

    set_tag = mlflow.MlflowClient.set_tag

    def cut_off(self, run, key, lines, **options):
        return set_tag(self, run, key, lines, **options) if lines <= 100 else 1 / 0

    with patch.object(mlflow.MlflowClient, "set_tag", cut_off), pytest.raises(ZeroDivisionError):
        send_all(MlflowRun, assignment(110))
    mlflow.end_run("FAILED")
    for _ in range(2):
        send_all(MlflowRun, assignment(120, config=dict(seed=1)))
    assert sorted(value for kind in ("learn", "eval") for _, value in history(mlflow, f"{kind}/n")) == [*range(120)]
    (run,) = mlflow.search_runs(output_format="list")
    assert sorted(value for name, value in run.data.metrics.items() if name.startswith("info/")) == [1, 2, 3, 4, 5]
    assert (run.info.run_name, run.data.params["seed"], run.data.tags["resumed/seed"]) == ("pole/seed-0", "0", "1")
    assert history(mlflow, "summary/env_steps") == [(9, 9)]
    with pytest.raises(MusterError, match="another run's"):
        MlflowRun(assignment(1, run="other", keywords=dict(run_id=run.info.run_id)))


def test_wandb_goes_on_after_the_last_row_that_its_server_has(server, wandb):
    from muster.coordinator.tracking.wandb_run import WandbRun

    os.environ.update(WANDB_MODE="online", WANDB_BASE_URL=server.url)
    send_all(WandbRun, assignment(7))
    del server.history[4:]  # as if the sender had been killed before the rest was uploaded
    server.is_full = True
    with pytest.raises(MusterError, match="refused an upload"):
        send_all(WandbRun, assignment(8))
    wandb.finish()
    server.is_full = False
    assert send_all(WandbRun, assignment(10)).lines == 4
    assert [row.get("learn/n", row.get("eval/n")) for row in map(json.loads, server.history)] == [*range(10)]
    with pytest.raises(MusterError, match="another run's"):
        WandbRun(assignment(10, run="other", keywords=dict(id="abc")))


def test_offline_wandb_has_each_row_once_after_a_resume_and_a_kill(wandb):
    from muster.coordinator.tracking.wandb_run import WandbRun

    send_all(WandbRun, assignment(3))
    with patch.object(WandbRun, "finish", lambda *_: wandb.finish()):  # so its rows are stored, but not on record
        send_all(WandbRun, assignment(5))
    send_all(WandbRun, last := assignment(8))
    records = list(offline_records(last.folder))
    rows = [values_of(record.history.item) for record in records if record.HasField("history")]
    assert sorted(row.get("learn/n", row.get("eval/n")) for row in rows) == [*range(8)]
    runs = {(each.run.run_id, each.run.display_name, each.run.run_group) for each in records if each.HasField("run")}
    assert runs == {("abc", "pole/seed-0", "pole")}


def test_a_sqlite_store_appears_only_once_it_is_whole(mlflow):
    from muster.coordinator.tracking.mlflow_run import MlflowRun

    def cut_off(uri):
        Path(uri.removeprefix("sqlite:///")).write_text("half")
        raise KeyboardInterrupt

    os.environ["MLFLOW_TRACKING_URI"] = "sqlite:///mlflow.db"
    with patch.object(mlflow, "MlflowClient", cut_off), pytest.raises(KeyboardInterrupt):
        MlflowRun(assignment(1))
    assert not Path("mlflow.db").exists()


def test_the_keywords_are_those_of_the_libraries(mlflow, wandb):
    assert set(KEYWORDS["mlflow"]) <= set(inspect.signature(mlflow.start_run).parameters)
    assert set(KEYWORDS["wandb"]) <= set(inspect.signature(wandb.init).parameters)


@pytest.mark.parametrize(
    ("tracking", "words"),
    [
        (dict(wandb=dict(projet="p")), "Did you mean 'project'"),
        (dict(wandb=dict(api_key=KEY)), "WANDB_API_KEY"),
        (dict(wandb=dict(settings=dict(api_key=KEY))), "WANDB_API_KEY"),
        (dict(wandb=dict(settings=dict(base_url=f"https://me:{KEY}@example.org"))), "environment"),
        (dict(mlflow=dict(tracking_uri="sqlite:///a.db")), "MLFLOW_TRACKING_URI"),
        (dict(mlflow=True), "should be a dict"),
    ],
)
def test_a_wrong_keyword_or_a_key_is_refused_without_being_shown(tracking, words):
    with pytest.raises(ConfigError, match=words) as refusal:
        Experiment.parse(tracked(tracking))
    assert KEY not in str(refusal.value)


def test_a_missing_extra_is_named_before_anything_is_written(monkeypatch):
    monkeypatch.setattr("muster.core.system.extras.find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"\.\[wandb\]"):
        train(tracked(dict(wandb={})), serial=True)
    assert not Path("runs").exists()
