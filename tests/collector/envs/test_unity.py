"""The recipe in docs/unity.md, as printed there, on a stand-in for ML-Agents."""

import json
import re
import sys

import psutil

from muster.core.config.source import ConfigSource
from muster.core.data.fragment import End, Fragment
from muster.core.system.processes import is_alive
from tests.support.runs import ROOT
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns


def configured(folder, envs):
    """The config, beside a package named like the real one."""
    (folder / "mlagents_envs" / "envs").mkdir(parents=True, exist_ok=True)
    for module in ("environment.py", "registry.py", "envs/unity_gym_env.py"):
        (folder / "mlagents_envs" / module).write_text("from tests.support.simulator import *")
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "unity.md").read_text(), re.DOTALL)[1]
    (folder / "unity.py").write_text(code)
    config = ConfigSource.of(folder / "unity.py").load().config
    policy = spy_policy(folder / f"spy-{envs}", eval=dict(episodes=1, envs=1, every_steps=64 if envs > 1 else None))
    return config | dict(policy=policy, stop={}, system=dict(collectors=1, envs_per_collector=envs))


def players(run, pattern="[0-9]"):
    """By folder name, what each simulator wrote into its folder."""
    try:
        logs = sorted(run.glob(f"slots/{pattern}/Player-*.log"))
        return {log.parent.name: json.loads(text) for log in logs if (text := log.read_text())}
    except FileNotFoundError:  # a restart is moving a folder aside
        return {}


def test_each_simulator_has_its_own_index_port_and_folder_after_a_crash_and_beside_another_run(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    first, second = tmp_path / "first", tmp_path / "second"
    with Turns(configured(tmp_path, envs=4), first) as turns, Turns(configured(tmp_path, envs=1), second) as neighbour:
        turns.run(until=lambda: turns.ledger.best_score is not None)
        neighbour.run(until=lambda: neighbour.ledger.version >= 1)
        before = players(first)

        psutil.Process(before["2"]["pid"]).kill()
        turns.run(until=lambda: players(first).get("2", before["2"]) != before["2"], rounds=10**6)

        after = players(first)
        live = [*after.values(), *players(second).values()]
        assert [player["worker_id"] for player in live] == [0, 1, 2, 3, 5, 0]
        assert len({player["port"] for player in live}) == 6
        assert len({player["seed"] for player in [*after.values(), before["2"]]}) == 6
        assert [name for name in after if after[name] != before[name]] == ["2"]
        assert players(first, "*.previous") == {"2.previous": before["2"]}
        assert not is_alive(before["2"]["player"])
        assert all(is_alive(player["player"]) for player in live)

    assert not any(is_alive(player[key]) for player in live for key in ("pid", "player"))
    assert (second / "slots" / "0" / "Player-0.closed").exists()
    assert set(Fragment.join(seen_batches(tmp_path / "spy-4")).end) - {End.CUT} == {End.TRUNCATED}
