"""Run folders that release cf084a0 made, one for each algorithm. They are never rewritten."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from muster.entry import train
from muster.entry.cli import app
from muster.policy import load
from tests.formats.sample_runs import CONFIGS
from tests.support.runs import metrics

SAMPLES = Path(__file__).parent / "cf084a0"
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes())


@pytest.fixture(params=CONFIGS)
def name(request, tmp_path):
    shutil.copytree(SAMPLES / request.param, tmp_path / "run")
    Path("config.py").write_text(f"from tests.formats.sample_runs import CONFIGS\nconfig = CONFIGS[{request.param!r}]")
    return request.param


def run(*arguments):
    result = CliRunner().invoke(app, [*arguments, "--config=config.py"])
    assert result.exit_code == 0, result.output
    return result.stdout


def test_it_resumes(name, tmp_path):
    before = (tmp_path / "run" / "metrics.jsonl").read_bytes()
    result = train(CONFIGS[name] | dict(stop=dict(env_steps=160)), dir="run", resume=True, serial=True)

    assert (result["version"], result["dropped_steps"], result["restarts"], result["warnings"]) == (10, 0, 1, [])
    assert [change["key"] for change in result["changes"]] == ["stop.env_steps"]
    assert result["updates"] > EXPECTED[name]["updates"]
    assert (tmp_path / "run" / "metrics.jsonl").read_bytes().startswith(before)
    assert [row["version"] for row in metrics(tmp_path / "run", "learn")] == list(range(1, 11))


def test_it_scores_as_it_did(name):
    scored = json.loads(run("eval", "run", "--episodes=2", "--json"))
    assert scored["returns"] == pytest.approx(EXPECTED[name]["returns"], rel=1e-4)


def test_it_exports(name):
    onnxruntime = pytest.importorskip("onnxruntime")
    run("export", "run", "--output=policy.onnx")
    session, agent = onnxruntime.InferenceSession("policy.onnx"), load("run", config="config.py")
    given = {each.name: np.zeros([1, *each.shape[1:]], np.float32) for each in session.get_inputs()}
    given["observation"] += 0.3
    assert session.run(["action"], given)[0][0] == pytest.approx(agent.act(given["observation"][0]), abs=1e-5)
