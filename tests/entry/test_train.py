import os
import re
import sys

import pytest

from muster.core.data.folder import EXCHANGE
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy.runtime.snapshot import Snapshot
from tests.support.envs import Counter
from tests.support.policies import VERSION
from tests.support.runs import metrics, summary


def counting(**stop):
    """Episodes of 4 steps, which return 4, in batches of 16."""
    return dict(
        env=dict(factory=Counter, kwargs=dict(lengths=(4,), actions=10**6)),
        policy=dict(type=VERSION, eval=dict(episodes=2, every_steps=64)),
        stop=stop,
        system=dict(collectors=1, envs_per_collector=2),
    )


@pytest.mark.parametrize(
    ("stop", "reason", "counter", "low", "high"),
    [
        (dict(env_steps=101, eval_return=5), "env_steps", "env_steps", 101, 101),
        (dict(episodes=30, env_steps=10**6), "episodes", "episodes", 30, 38),
        (dict(eval_return=4, episodes=10**6), "eval_return", "best_eval_return", 4, 4),
        (dict(seconds=0.3), "seconds", "seconds", 0.3, 200),
    ],
)
def test_the_first_stop_condition_met_ends_the_run(tmp_path, stop, reason, counter, low, high):
    result = train(counting(**stop), dir="run", serial=True)

    assert result == summary(tmp_path / "run")
    assert result["stop_reason"] == reason
    assert low <= result[counter] <= high
    assert Snapshot.read(tmp_path / "run" / "final.safetensors").version == result["version"]
    assert reason == "eval_return" or metrics(tmp_path / "run", "eval")[-1]["version"] == result["version"]


def test_used_files_are_removed(tmp_path):
    config = counting(env_steps=1600) | dict(checkpoint=dict(every_seconds=1e-9, keep=2))
    train(config, dir="run", serial=True)
    left = {name: len(list((tmp_path / "run" / name).iterdir())) for name in EXCHANGE}
    assert left == dict(fragments=1, snapshots=2, checkpoints=2)


def test_a_used_folder_is_left_as_it_is_but_one_that_never_trained_is_reused(tmp_path):
    with pytest.raises(ConfigError):
        train(counting() | dict(env=dict(id="Nothing-v0")), dir="run", serial=True)
    train(counting(env_steps=32), dir="run", serial=True)
    before = {path: path.read_bytes() for path in (tmp_path / "run").rglob("*.*") if path.is_file()}

    with pytest.raises(ConfigError, match=r"already holds a run.*--resume"):
        train(counting(env_steps=64), dir="run", serial=True)

    assert {path: path.read_bytes() for path in before if path.suffix != ".sqlite"}.items() <= before.items()
    assert train(counting(env_steps=64), dir="run", serial=True, resume=True)["version"] == 4


def test_a_name_is_text_and_not_a_path_or_a_terminal_command(tmp_path, capsys):
    train(counting(env_steps=16) | dict(name="../[bold]a\x1b[2J"), serial=True)
    assert [path.parent for path in tmp_path.glob("**/summary.json")] == list((tmp_path / "runs").iterdir())
    assert "../[bold]a?[2J" in capsys.readouterr().out


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_gets_a_live_display(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    terminal, ours = os.openpty()
    with os.fdopen(ours, "w") as stdout, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        train(counting(env_steps=64), dir="run", serial=True)
    shown = b""
    while b"Used up stop.env_steps" not in shown:
        shown += os.read(terminal, 65536)
    os.close(terminal)

    assert re.search(rb"\x1b\[1m.* steps .*return", shown)
    assert b"waiting for" in shown
