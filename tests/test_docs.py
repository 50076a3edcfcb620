"""The manual stays true."""

import re
import runpy
import subprocess
import sys

import pytest

from benchmarks import learning, scale, speed
from muster.core.config import ConfigSource
from muster.core.folder import read_json
from muster.policy.experiment import Experiment
from tests.support.runs import ROOT

DOCS = ROOT / "docs"


def save_example(page, path):
    path.write_text(re.search(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)[1])
    return path


def test_the_settings_page_is_current():
    assert runpy.run_path(DOCS / "generate_settings.py")["page"]() == (DOCS / "settings.md").read_text("utf-8")


@pytest.mark.parametrize("source", [learning, scale, speed], ids=lambda module: module.__name__)
def test_each_table_shows_the_recorded_figures(source):
    assert source.table(read_json(source.RESULTS)) in (DOCS / "benchmarks.md").read_text("utf-8")


def test_the_example_config_is_valid(tmp_path):
    config = ConfigSource.of(save_example("configs.md", tmp_path / "acrobot.py")).load().config
    assert Experiment.parse(config).settings.name == "acrobot"


def test_the_python_example_trains_and_acts(tmp_path):
    names = runpy.run_path(save_example("commands.md", tmp_path / "example.py"))
    assert (names["summary"]["env_steps"], names["reward"]) == (4096, 1)


def test_the_example_algorithm_conforms_from_outside_the_package(tmp_path):
    script = save_example("own-algorithm.md", tmp_path / "reinforce.py")
    assert subprocess.run([sys.executable, script]).returncode == 0


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(DOCS.glob("*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text("utf-8"))):
        assert (page.parent / target).exists(), target
