"""`muster info` on real runs, and on what is none. The export tests compare it with ONNX files and C comments."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from muster.entry import MusterError, train
from muster.entry.cli import app
from muster.policy.runtime.snapshot import Snapshot
from tests.support.hosting import small_config
from tests.support.runs import ROOT

FORMATS = ROOT / "tests" / "formats"


def info(*arguments):
    return CliRunner().invoke(app, ["info", *map(str, arguments)], catch_exceptions=False).output


def test_a_run_has_its_fresh_score_and_provenance_and_only_its_best_policy_has_that_score(caplog):
    policy = dict(eval=dict(every_steps=64, episodes=1, final_episodes=3))
    summary = train(small_config(dict(id="CartPole-v1"), policy, env_steps=128), dir="run", serial=True)
    about, best = json.loads(info("run", "--json")), Snapshot.read(Path("run"))

    assert (about["algorithm"], about["env"], about["env_steps"]) == ("ppo", "CartPole-v1", best.env_steps)
    assert (about["score"]["mean_return"], about["score"]["episodes"]) == (summary["final_eval_return"], 3)
    assert about["provenance"]["packages"]["torch"] and "git" in about["provenance"]
    assert info("run") == info("run/best.safetensors") and "out action: int64 [], from 0 to 1\n" in info("run")

    shutil.copy("run/best.safetensors", "run/copied.safetensors")
    Path("run/final.safetensors").write_bytes(Snapshot(**vars(best) | dict(version=99)).to_bytes())
    assert all("none on fresh seeds" in info(f"run/{name}.safetensors") for name in ("copied", "final"))
    assert "broke a limit" not in info("run")
    Path("run/summary.json").write_text(json.dumps(summary | dict(meets_constraints=False)))
    assert "broke a limit" in info("run")
    edits = [dict(final_eval=1), dict(final_eval=dict(version=best.version)), dict(final_eval_return="high")]
    for text in ("{", *(json.dumps(summary | edit) for edit in edits)):
        caplog.clear()
        Path("run/summary.json").write_text(text)
        assert "none on fresh seeds" in info("run") and "summary.json is damaged" in caplog.text
    Path("run/provenance.json").write_text('{"starts": [1]}')
    assert "torch" in info("run") and "provenance.json is damaged" in caplog.text


def test_a_policy_from_before_a_resume_has_the_command_that_made_it(monkeypatch):
    for steps in (64, 128):
        monkeypatch.setattr(sys, "argv", ["train.py", f"to-{steps}"])
        config = small_config(dict(id="CartPole-v1"), env_steps=steps) | dict(checkpoint=dict(policy_every_steps=64))
        train(config, dir="run", serial=True, resume=steps > 64)
    for path, made_by in {"run/policies/64.safetensors": "to-64", "run": "to-128"}.items():
        assert json.loads(info(path, "--json"))["provenance"]["command"] == ["train.py", made_by]


def test_an_earlier_releases_league_lists_its_group_and_has_no_provenance():
    said = info(FORMATS / "3" / "league")
    assert "/action: int64" in said and "Provenance: not recorded" in said and "sampled" in said


def test_an_earlier_releases_onnx_file_says_what_it_has():
    onnx = pytest.importorskip("onnx")
    model = onnx.parser.parse_model("old (float[batch, 4] observation) => (int64[batch] action) {}")
    spaces = Snapshot.read(FORMATS / "1" / "run").spaces.model_dump_json()
    metadata = dict(format="1", name="7", version="2", env_steps="4096", spaces=spaces)
    onnx.helper.set_model_props(model, {f"muster.{key}": value for key, value in metadata.items()})
    onnx.save(model, "old.onnx")
    assert "4,096 env steps" in info("old.onnx") and json.loads(info("old.onnx", "--json"))["algorithm"] is None


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("empty.onnx", "", "no metadata of Muster's"),
        ("notes.onnx", "no model", "is not an ONNX file"),
        ("notes.txt", "no policy", "is not a Muster snapshot"),
        ("policy.c", "", "first comment"),
    ],
)
def test_another_file_is_refused_by_name(name, text, words):
    pytest.importorskip("onnx")
    Path(name).write_text(text)
    with pytest.raises(MusterError, match=f"{name}.*{words}"):
        info(name)
