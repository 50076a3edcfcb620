"""`muster plot`: which runs make a curve, what its band means, and the file."""

import json
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from typer.testing import CliRunner

from muster.core.system.errors import ConfigError
from muster.entry.cli import app
from muster.entry.tools.comparison import compare
from muster.entry.tools.plot import band, draw
from muster.policy.runtime.experiment import Experiment
from tests.support.runs import ROOT

STORED = ROOT / "tests/formats/1/run"
PAGE = (ROOT / "docs/watching.md").read_text("utf-8")


def make_run(path, seed=0, name="sample", gamma=0.99, without=None):
    """The stored run, with another config. Its `loss` goes by PPO's name."""
    config = json.loads((STORED / "config.json").read_text()) | dict(name=name, seed=seed)
    config["policy"]["gamma"] = gamma
    lines = (STORED / "metrics.jsonl").read_text().replace('"loss"', '"value_loss"').splitlines(keepends=True)
    (path := Path(path)).mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(config))
    (path / "metrics.jsonl").write_text("".join(line for line in lines if not without or without not in line))
    return path


def plot(*arguments):
    return CliRunner().invoke(app, ["plot", *map(str, arguments)], catch_exceptions=False).output


def values(comparison):
    return {label: [np.array(curve).tolist() for curve in curves] for label, curves in comparison.groups.items()}


@pytest.fixture
def runs():
    for seed in range(3):
        make_run(f"runs/base/seed-{seed}", seed)
        make_run(f"runs/short/seed-{seed}", seed, gamma=0.5)
    return Path("runs")


def test_the_manuals_examples_work(runs):
    outputs = [plot(*shlex.split(line)) for line in re.findall(r"^muster plot (.*)", PAGE, re.MULTILINE)]
    drew = "Drew sample, policy.gamma=0.99 (3 runs); sample, policy.gamma=0.5 (3 runs) in"
    assert outputs == [f"{drew} plot.png\n", f"{drew} loss.pdf\n"]
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG") and Path("loss.pdf").read_bytes().startswith(b"%PDF")

    Path("example.py").write_text(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1])
    assert runpy.run_path("example.py")["scores"] == [(32, 8.0)]


def test_a_run_counts_once_however_it_is_named(runs):
    found = compare([runs / "base", (runs / "base/seed-1").absolute(), make_run("my runs/a", 7)], "lag", "seconds")
    assert values(found) == {"sample (4 runs)": 4 * [[[0.115, 0.195, 0.32, 0.395], [0, 1, 1, 1]]]}


def test_a_repeated_seed_is_pointed_out():
    found = compare([make_run("a", 4), make_run("b", 5), make_run("c", 4)], None, "env_steps")
    assert (list(found.groups), found.remarks) == (["sample (3 runs)"], ["c has seed 4, as a has. Both count."])


def test_namesakes_that_differ_in_much_go_by_their_folder():
    config = dict(name="sample", seed=0, env=dict(id="Other-v0"), policy=dict(type="dqn", gamma=0.5, tape=False))
    (make_run("other") / "config.json").write_text(json.dumps(config))
    labels = list(compare([make_run("a"), Path("other")], None, "env_steps").groups)
    assert labels == ["sample as in a", "sample as in other"]


def test_namesakes_of_different_algorithms_go_by_those():
    for name in ("dqn", "ppo"):
        config = dict(name="sample", seed=0, env=dict(id="CartPole-v1"), policy=dict(type=name))
        (make_run(name) / "config.json").write_text(json.dumps(Experiment.parse(config).json))
    labels = list(compare([Path("dqn"), Path("ppo")], None, "env_steps").groups)
    assert labels == ['sample, policy.type="dqn"', 'sample, policy.type="ppo"']


def test_runs_without_evaluations_show_their_training_return():
    blind = make_run("blind", name="blind", without='"eval"')
    alone = compare([blind], None, "env_steps")
    assert (values(alone), alone.y_label) == ({"blind": [[[64], [29.5]]]}, "training return")

    young, empty = make_run("young", 1, without='"eval"'), make_run("empty", 2, without="kind")
    mixed = compare([blind, make_run("a"), make_run("b", 3), young, empty], None, "env_steps")
    assert values(mixed) == {
        "blind (training return)": [[[64], [29.5]]],
        "sample (2 runs, evaluation return)": 2 * [[[32], [8]]],
    }
    assert [remark.split()[2] for remark in mixed.remarks] == ["young,", "empty,"]


def test_the_band_spans_the_runs_where_all_have_values():
    first, second = np.array([[0, 10, 20], [0, 10, 0]], float), np.array([[5, 15, 40], [1, 3, 3]], float)
    assert band([first, second]).tolist() == [[5, 10, 15, 20], [3, 6, 4, 1.5], [1, 2, 3, 0], [5, 10, 5, 3]]


def test_labels_stay_text_and_curves_need_not_overlap():
    labels = ["_hidden", r"$\oops$ <b>&"]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw({label: [([1], [2]), ([4, 3], [5, 6])] for label in labels}, Path("a.svg"), "$x^$", "y")
    assert {*labels, "$x^$"} <= set(ElementTree.parse("a.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere", "nowhere is not a folder"),
        ("bare", "bare holds no run"),
        ("damaged", "Cannot read the run in damaged"),
        ("empty", "no metrics yet"),
        ("runs --metric value_los", r"Did you mean value_loss\? --metric takes: .*epsilon"),
        ("runs --against time", "env_steps or seconds"),
        ("runs --output plot.bmp", r"\.png or \.svg or \.pdf"),
        ("runs --output mine.png", "mine.png exists"),
    ],
)
def test_a_mistake_is_explained_and_costs_no_file(runs, arguments, message):
    Path("bare").mkdir()
    Path("mine.png").write_text("mine")
    make_run("empty", without="kind")
    shutil.copy("mine.png", make_run("damaged") / "config.json")
    before = set(Path().iterdir())
    with pytest.raises(ConfigError, match=message):
        plot(*arguments.split())
    assert set(Path().iterdir()) == before and Path("mine.png").read_text() == "mine"


def test_a_missing_extra_is_named(runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ConfigError, match=r"\[plot\]"):
        plot(runs)


def test_each_env_has_its_own_chart():
    (make_run("other") / "config.json").write_text(json.dumps(dict(name="other", seed=0, env=dict(id="Other-v0"))))
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot(make_run("a"), "other", "--output=a.svg")
    texts = list(ElementTree.parse("a.svg").getroot().itertext())
    assert texts.count("env steps") == 2 and "Other-v0" in texts
