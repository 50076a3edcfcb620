"""What counts as another config, and what a resume may change."""

import dataclasses
import functools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from muster.core.config.code import strip_code
from muster.core.config.source import ConfigSource
from muster.core.system.errors import ConfigError, MusterError
from muster.entry import train
from muster.entry.terminal.display import outcome
from muster.policy.runtime.experiment import Experiment
from muster.worker.worker import WorkerOptions
from tests.support.envs import Counter
from tests.support.runs import metrics
from tests.support.turns import Turns


def maze(slot, walls=None):
    return Counter(slot, lengths=(4,))


def config(env_steps=64, env=None, every_steps=None, **learn):
    return dict(
        env=env or dict(factory=maze),
        policy=dict(
            type="ppo",
            model=dict(hidden=[4]),
            collect=dict(steps=16),
            learn=dict(epochs=1) | learn,
            eval=dict(episodes=1, every_steps=every_steps),
        ),
        stop=dict(env_steps=env_steps),
        system=dict(collectors=1, envs_per_collector=2),
    )


@dataclasses.dataclass
class Layout:
    width: int


VALUES = {
    "array": lambda n: np.arange(2000) == 1000 + n,
    "array's type": lambda n: np.zeros(2, [np.int32, np.float32][n]),
    "tensor": lambda n: torch.full((2,), float(n)),
    "partial": lambda n: functools.partial(maze, walls=n),
    "dataclass": Layout,
    "set": lambda n: {"a", "b", n},
    "keys that are no text": lambda n: {(0, 1): n},
    "infinity": lambda n: [float("inf"), float("-inf")][n],
    "path": lambda n: Path(f"level-{n}.txt"),
    "nested": lambda n: dict(levels=[(np.array([n]),)]),
}


@pytest.mark.parametrize("make", VALUES.values(), ids=VALUES)
def test_values_that_json_cannot_hold_are_told_apart(make):
    first, same, other = (
        Experiment.parse(config(env=dict(factory=maze, kwargs=dict(walls=make(n))))) for n in (0, 0, 1)
    )
    stored = json.loads(json.dumps(first.json))
    assert not same.changes_from(stored)
    assert [key.split(".")[:3] for key in other.blocking_changes(stored)] == [["env", "kwargs", "walls"]]


def test_a_resume_with_another_partial_is_refused():
    train(config(env=dict(factory=functools.partial(maze, walls=1))), dir="run", serial=True)
    with pytest.raises(ConfigError, match=r"env\.factory is another partial, with other values"):
        train(config(128, env=dict(factory=functools.partial(maze, walls=2))), dir="run", serial=True, resume=True)


def test_a_collector_with_another_array_is_refused(tmp_path):
    file = tmp_path / "other.py"
    file.write_text(
        "import numpy\n"
        "def maze(walls): ...\n"
        "config = dict(env=dict(factory=maze, kwargs=dict(walls=numpy.ones(3))), policy=dict(type='ppo'))"
    )
    with Turns(config(env=dict(factory=maze, kwargs=dict(walls=np.zeros(3)))), tmp_path / "run") as turns:
        turns.start(WorkerOptions("collector", "late", source=ConfigSource.of(file)))
        with pytest.raises(ConfigError, match=r"not the run's: env\.kwargs\.walls is another ndarray"):
            turns.workers.pop("late").turn(0)
        assert turns.run().stop_reason == "env_steps"


def test_a_resume_announces_a_setting_that_goes_back_to_the_configs_value(capsys):
    train(config(128), dir="run", serial=True)
    train(config(64), dir="run", serial=True, resume=True)
    assert "From here on, stop.env_steps is 64, not 128." in "".join(capsys.readouterr())


def test_a_key_that_a_stored_config_lacks_has_its_default():
    experiment = Experiment.parse(config())
    stored = json.loads(json.dumps(experiment.json))
    del stored["policy"]["learn"]["clip_ratio"], stored["env"]["max_failures"], stored["checkpoint"]

    assert not experiment.changes_from(stored)
    assert list(Experiment.parse(config(magnet_weight=2)).blocking_changes(stored)) == ["policy.learn.magnet_weight"]


def test_a_rate_of_zero_is_announced_and_a_resume_may_raise_it(tmp_path):
    falling = dict(start=1e-3, end=0, env_steps=32)
    with Turns(config(learning_rate=falling), tmp_path / "run") as turns:
        first = turns.run()
    second = train(config(128, learning_rate=falling | dict(env_steps=128)), dir="run", serial=True, resume=True)

    assert "Warning: learning_rate is 0 from env step 32 on" in outcome(first)
    rates = [row["learning_rate"] for row in metrics(tmp_path / "run", "learn")]
    assert rates == pytest.approx([1e-3, 5e-4, 0, 0, 5e-4, 3.75e-4, 2.5e-4, 1.25e-4])
    assert not second["warnings"]
    assert {(change["env_steps"], change["key"]) for change in second["changes"]} == {
        (64, "policy.learn.learning_rate.env_steps"),
        (64, "stop.env_steps"),
    }


def test_a_slow_evaluation_has_the_steps_of_its_version_and_those_it_displaced_are_counted(tmp_path):
    with Turns(config(160, every_steps=16), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.workers["evaluator"].holding)
        turns.run(until=lambda: turns.ledger.version == 6, without=["evaluator"])
        status = turns.run()

    rows = metrics(tmp_path / "run", "eval")
    assert [row["env_steps"] for row in rows] == [16 * row["version"] for row in rows]
    assert status.skipped_evaluations == 10 - len(rows) >= 4
    assert f"still being played: {status.skipped_evaluations}" in outcome(status)


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (dict(model=dict(hidden=[True, "8"])), r"policy\.model\.hidden: must be a number, such as 1, not True"),
        (dict(collect=dict(steps=128)), r"policy\.collect\.steps is 128, .* stop\.env_steps, 64"),
    ],
)
def test_settings_that_cannot_be_meant_are_refused(policy, message):
    with pytest.raises(ConfigError, match=message):
        train(config() | dict(policy=dict(type="ppo", **policy)), serial=True)


def test_a_journal_of_a_newer_release_is_refused_as_such(tmp_path):
    train(config(16), dir="run", serial=True)
    with closing(sqlite3.connect(tmp_path / "run" / "journal.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(MusterError, match=r"written by a newer Muster: it has journal format 99.* Upgrade Muster"):
        train(config(), dir="run", serial=True, resume=True)


def test_an_import_path_is_code_wherever_a_setting_takes_code():
    assert strip_code(dict(league=dict(opponents=["bots:greedy"])))["league"]["opponents"] == [{"$code": "bots:greedy"}]
    assert strip_code(dict(name="a:b", system=dict(learner_device="cuda:x"))) == dict(
        name="a:b", system=dict(learner_device="cuda:x")
    )
