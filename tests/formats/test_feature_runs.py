"""Run folders and a sweep that release 4d4c5d4 made. They are never rewritten."""

import json
import shutil
from pathlib import Path

import pytest

from muster.entry import evaluate, sweep, train
from tests.formats.feature_runs import CONFIGS, SWEEP
from tests.support.runs import metrics

SAMPLES = Path(__file__).parent / "4d4c5d4"
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes())


@pytest.fixture(params=CONFIGS)
def name(request, tmp_path):
    shutil.copytree(SAMPLES / request.param, tmp_path / "run")
    if "demonstrations" in CONFIGS[request.param]["policy"]:
        pytest.importorskip("minari")
        shutil.copytree(SAMPLES / "dataset", tmp_path / "dataset")
    return request.param


def test_it_resumes_under_the_config_that_began_it(name, tmp_path):
    before = (tmp_path / "run" / "metrics.jsonl").read_bytes()
    budget = 2 * metrics(tmp_path / "run", "learn")[-1]["env_steps"]
    result = train(CONFIGS[name] | dict(stop=dict(env_steps=budget)), dir="run", resume=True, serial=True)

    assert (result["version"], result["dropped_steps"], result["restarts"]) == (10, 0, 1)
    assert [change["key"] for change in result["changes"]] == ["stop.env_steps"]
    assert result["updates"] > EXPECTED[name]["updates"]
    assert (tmp_path / "run" / "metrics.jsonl").read_bytes().startswith(before)


def test_it_scores_as_it_did(name):
    scored = evaluate("run", episodes=2, config=CONFIGS[name])
    assert scored["returns"] == pytest.approx(EXPECTED[name]["returns"], rel=1e-4)


def test_the_sweep_takes_a_further_trial(tmp_path):
    pytest.importorskip("optuna")
    shutil.copytree(SAMPLES / "sweep", tmp_path / "sweep")
    before = json.loads((SAMPLES / "sweep" / "sweep.json").read_bytes())["trials"]
    trials = sweep(SWEEP, "sweep", trials=3, resume=True)["trials"]
    assert [trial["state"] for trial in trials] == ["complete"] * 3
    assert [trial["score"] for trial in trials[:2]] == [trial["score"] for trial in before]
