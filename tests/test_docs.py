"""The manual stays true."""

import re
import runpy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from benchmarks import learning, scale, speed
from muster.core.config.source import ConfigSource
from muster.core.data.folder import read_json, write_json
from muster.entry import check_conformance, start, train
from muster.policy.runtime.experiment import Experiment
from tests.support.hosting import small_config
from tests.support.puzzles import Robot
from tests.support.runs import ROOT, metrics
from tests.support.turns import Turns

DOCS = ROOT / "docs"

WIND_TUNNEL = """
import gymnasium

class WindTunnel(gymnasium.Wrapper):
    def __init__(self, mesh, **place):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.drag = {"coarse": 1}[mesh] + (place.keys() == {"port", "case_dir", "seed"})

    def step(self, action):
        return *super().step(action)[:4], {"drag": self.drag}
"""


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def save_example(page, path):
    path.write_text(examples(page)[0])
    return path


def train_briefly(config):
    """Returns the last row of metrics."""
    policy = config["policy"] | dict(collect=dict(steps=32), eval=dict(every_steps=None))
    short = dict(policy=policy, stop=dict(env_steps=64), system=dict(collectors=1, envs_per_collector=2))
    assert train(config | short, dir="run", serial=True)["updates"]
    return metrics(Path("run"), "learn")[-1]


def test_the_settings_page_is_current():
    assert runpy.run_path(DOCS / "generate_settings.py")["page"]() == (DOCS / "settings.md").read_text("utf-8")


@pytest.mark.parametrize("source", [learning, scale, speed], ids=lambda module: module.__name__)
def test_each_table_shows_the_recorded_figures(source):
    assert source.table(read_json(source.RESULTS)) in (DOCS / "benchmarks.md").read_text("utf-8")


@pytest.mark.parametrize("page", ["../README.md", "configs.md"])
def test_the_example_config_trains(page, tmp_path):
    config = ConfigSource.of(save_example(page, tmp_path / "acrobot.py")).load().config
    assert Experiment.parse(config).settings.name == "acrobot"
    assert "policy_loss" in train_briefly(config)


@pytest.mark.parametrize("with_slot", [False, True])
def test_the_example_simulator_trains_and_logs_its_number(with_slot, tmp_path, monkeypatch):
    (tmp_path / "wind_tunnel.py").write_text(WIND_TUNNEL)
    monkeypatch.syspath_prepend(tmp_path)
    exec("".join(examples("envs.md")), names := {})
    if with_slot:
        names["config"]["env"]["factory"] = names["make_env"]
    assert train_briefly(names["config"])["info/drag"] == 1 + with_slot


@pytest.mark.parametrize(("number", "key"), [*enumerate(["preprocess"] * 2 + ["model"] * 2)])
def test_the_examples_for_observations_train(number, key):
    memory = gymnasium.spaces.Box(0, 255, (128,), np.uint8)

    def console():
        cartpole = gymnasium.make("CartPole-v1")
        return gymnasium.wrappers.TransformObservation(cartpole, lambda _: memory.low, memory)

    exec(examples("observations.md")[number], names := {})
    config = dict(env=dict(factory=Robot if key == "model" else console), policy={"type": "ppo", key: names[key]})
    assert "policy_loss" in train_briefly(config)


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


def test_the_learning_benchmark_trains_though_a_result_is_on_record(tmp_path, monkeypatch):
    monkeypatch.setitem(learning.TARGETS, "cartpole_ppo", learning.Target(475, 2048, 0, seeds=(0,)))
    monkeypatch.setattr("benchmarks.judges.EPISODES", 2)
    label, results = "cartpole_ppo stop.env_steps=2048", tmp_path / "results.json"
    write_json(results, {label: {"0": {"score": 500, "env_steps": 1}}})
    learning.measure(["cartpole_ppo"], ["stop.env_steps=2048"], results)
    assert read_json(results)[label]["0"]["env_steps"] == 2048
    assert not list(Path("runs/learning").iterdir())


def test_the_example_of_a_handle_stops_its_run(monkeypatch):
    monkeypatch.setattr("muster.entry.start", partial(start, serial=True), raising=False)
    exec(examples("research.md")[1], names := {})
    assert names["summary"]["env_steps"] > 5000 and max(names["scores"]["lengths"]) <= 50


def test_the_example_curriculum_sets_the_envs_gravity():
    exec(examples("research.md")[2], names := {})
    assert 2 < train_briefly(dict(env=names["env"], policy=dict(type="ppo")))["controls/g"] < 2.1


@pytest.mark.parametrize(
    ("number", "base", "metric"), [(3, "PPO", "reward_loss"), (4, "PPO", "surprise"), (4, "DQN", "surprise")]
)
def test_an_example_variant_learns_its_part_and_a_new_learner_goes_on_with_the_same_bits(
    number, base, metric, tmp_path
):
    code = examples("research.md")[number].replace("PPO", base)
    assert len(code.splitlines()) < 40
    (tmp_path / "variant.py").write_text(code)
    config = ConfigSource.of("variant.py").load().config
    env = config["env"] | dict(max_episode_steps=8)  # so that each batch has like observations
    collect = dict(steps=64) | (dict(warmup_steps=0) if base == "DQN" else {})
    config = small_config(env, config["policy"] | dict(collect=collect, learn={}), env_steps=512)
    config["system"]["deterministic"], config["checkpoint"] = True, dict(every_updates=20)
    for name in ("whole", "replaced"):
        with Turns(config, tmp_path / name) as turns:
            turns.run(until=lambda: turns.ledger.version == 5)
            if name == "replaced":
                turns.replace("learner")
            turns.run()
    whole, replaced = ([row[metric] for row in metrics(tmp_path / name, "learn")] for name in ("whole", "replaced"))
    assert whole == replaced and whole[-1] < whole[0]


def test_the_example_of_other_critics_conforms():
    exec(examples("research.md")[5], names := {})
    small = dict(model=dict(hidden=[16], critic_hidden=[16]), gamma=0.5, collect=dict(steps=64, warmup_steps=128))
    learn = dict(batch_size=16, learning_rate=0.01, updates_per_step=0.25)
    check_conformance(names["config"]["policy"] | small | dict(learn=learn), "box")


def test_the_published_size_is_a_config():
    exec("".join(examples("efficient.md")), names := {})
    assert Experiment.parse(names["config"] | dict(policy=names["policy"])).policy.settings.learn.bins == 101


def test_the_example_batched_env_trains():
    exec(examples("vector.md")[0], names := {})
    assert train_briefly(names["config"] | dict(policy=dict(type="ppo")))["episode_length"] == 30


def test_the_example_of_several_agents_trains_and_acts():
    pytest.importorskip("mpe2")
    exec(examples("agents.md")[0], names := {})
    assert train_briefly(names["config"])["agent_steps"] == 192
    exec(examples("agents.md")[1], names)
    assert all(names["truncations"].values())


def test_the_example_game_is_learned_and_beats_its_user(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(save_example("league.md", tmp_path / "nim.py").parent)
    config = ConfigSource.of("nim.py").changed({"stop.env_steps": 10_000, "policy.eval.every_steps": None})
    train(config.load().config, dir="runs/nim", serial=True)
    for stones in "123":
        exec(examples("league.md")[1], {"input": lambda prompt, stones=stones: stones})
        assert capsys.readouterr().out.endswith("The winner is first\n")
