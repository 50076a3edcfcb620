"""A new learner carries on exactly where the old one was, whatever became of the files."""

import dataclasses
import errno
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from muster.core.system.errors import Fatal, MusterError
from muster.core.system.files import partial_path
from muster.entry import train
from muster.learner import service
from muster.policy.algorithms import ppo
from muster.policy.runtime.snapshot import Snapshot
from muster.worker import exchange
from tests.support.runs import metrics, summary
from tests.support.turns import Turns

REPLAY = dict(batch_size=16, updates_per_step=0.1, replay=dict(size=300, prioritized=True))
ROUNDS = dict(steps=50, warmup_steps=50)
POLICIES = {
    "ppo": dict(collect=dict(steps=50), learn=dict(epochs=2), model=dict(hidden=[8], recurrent=dict(size=4))),
    "impala": dict(collect=dict(steps=50)),
    "dqn": dict(collect=ROUNDS, learn=REPLAY | dict(n_step=3, target_every_updates=7)),
    "sac": dict(collect=ROUNDS, learn=REPLAY),
    "td3": dict(collect=ROUNDS, learn=REPLAY),
    "efficient_sac": dict(collect=ROUNDS, learn=REPLAY, model=dict(hidden=[8], critic_hidden=[8])),
    "efficient_dqn": dict(collect=ROUNDS, learn=REPLAY),
    "es": dict(collect=dict(population=4, max_episode_steps=12), learn=dict(optimizer="adam")),
}


def config_for(name, env_steps=500, every_updates=12, **policy):
    common = dict(type=name, model=dict(hidden=[8]), preprocess=[dict(type="normalize")], eval=dict(every_steps=None))
    return dict(
        env=dict(id="CartPole-v1" if name.endswith("dqn") else "Pendulum-v1"),
        policy=common | POLICIES[name] | policy,
        stop=dict(env_steps=env_steps),
        checkpoint=dict(every_seconds=None, every_updates=every_updates),
        system=dict(collectors=1, envs_per_collector=5, deterministic=True),
    )


def final_state(folder):
    state = Snapshot.read(Path(folder, "final.safetensors")).state
    return {f"{name}.{key}": array.tobytes() for name, arrays in state.items() for key, array in arrays.items()}


@pytest.fixture(scope="module")
def undisturbed_dqn(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    train(config_for("dqn"), dir=folder, serial=True)
    return final_state(folder)


@pytest.mark.parametrize("name", POLICIES)
def test_replacing_the_learner_again_and_again_changes_no_bit(tmp_path, monkeypatch, name):
    config = config_for(name, every_updates=3 if name in ("impala", "es") else 12)
    train(config, dir="undisturbed", serial=True)
    monkeypatch.setattr(service, "_CATCH_UP_SAVE_SECONDS", 1e-3)

    with Turns(config, tmp_path / "run") as turns:
        for version in (0, 2, 5, 7, 8):
            turns.run(until=lambda version=version: turns.ledger.version == version)
            turns.replace("learner")
        status = turns.run()

    assert final_state("run") == final_state("undisturbed")
    assert status.updates == summary(tmp_path / "undisturbed")["updates"] > 0
    assert [row["version"] for row in metrics(tmp_path / "run", "learn")] == list(range(1, status.version + 1))


class Killed(BaseException):
    pass


@pytest.mark.parametrize("stage", ["in a segment", "before the main file", "in the main file", "before the report"])
def test_a_learner_killed_at_any_stage_of_a_save_loses_nothing(tmp_path, monkeypatch, undisturbed_dqn, stage):
    write = exchange.write_whole

    def write_until_killed(path, data, **options):
        is_main = path.stem.count("-") == 1
        if path.parent.name == "checkpoints" and (is_main or stage == "in a segment"):
            if stage.startswith("in "):
                partial_path(path).write_bytes(data[: len(data) // 2])
            if stage == "before the report":
                write(path, data, **options)
            raise Killed
        write(path, data, **options)

    with Turns(config_for("dqn"), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 5)
        with monkeypatch.context() as patch, pytest.raises(Killed):
            patch.setattr(exchange, "write_whole", write_until_killed)
            turns.run()
        turns.replace("learner")
        turns.run()

    assert final_state("run") == undisturbed_dqn
    kept = {name for checkpoint in turns.ledger.checkpoints for name in checkpoint.files}
    assert {f"checkpoints/{path.name}" for path in (tmp_path / "run" / "checkpoints").iterdir()} == kept


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-1])


def test_a_damaged_checkpoint_gives_way_to_the_one_before_with_a_warning(tmp_path, undisturbed_dqn):
    with Turns(config_for("dqn"), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 8)
        newest, older = turns.ledger.checkpoints
        cut_short(tmp_path / "run" / newest.files[0])
        turns.replace("learner")
        (notice,) = turns.run().notices

    assert newest.files[0] in notice.text and f"checkpoint of version {older.version}" in notice.text
    assert final_state("run") == undisturbed_dqn


def test_with_no_whole_checkpoint_the_run_fails_and_says_what_is_left_to_do(tmp_path):
    with Turns(config_for("ppo"), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 8)
        for path in (tmp_path / "run" / "checkpoints").iterdir():
            cut_short(path)
        turns.replace("learner")
        with pytest.raises(Fatal, match=r"No checkpoint can be read.*init_from"):
            turns.run()
        assert turns.housekeeper.finish().stop_reason == "failed"
    assert Snapshot.read(tmp_path / "run").version == 8


def test_a_damaged_fragment_is_counted_as_dropped_and_never_learned_from(tmp_path):
    with Turns(config_for("dqn"), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 3)
        turns.run(until=lambda: turns.ledger.batches[-1].fragments, without=["learner"])
        (name,) = turns.ledger.batches[-1].fragments
        data = bytearray((tmp_path / "run" / name).read_bytes())
        data[-100] ^= 1
        (tmp_path / "run" / name).write_bytes(data)
        status = turns.run()

    assert (status.env_steps, status.dropped_steps) == (500, 50)
    assert Snapshot.read(tmp_path / "run").state["observation_normalizer"]["parts.0.count"] == 450
    assert f"{name} is damaged" in status.notices[-1].text


def test_a_large_replay_is_not_written_again_by_each_checkpoint(tmp_path):
    wide = [dict(type="select", indices=[0] * 5000)]
    config = config_for("dqn", 1500, 5, learn=REPLAY | dict(replay=dict(size=1200)), preprocess=wide)
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 26)
        turns.replace("learner")
        turns.run()

    newest, older = (set(checkpoint.files) for checkpoint in turns.ledger.checkpoints)
    sizes = {name: (tmp_path / "run" / name).stat().st_size for name in newest}
    assert sum(sizes.values()) > 1200 * 5000 * 4
    assert sum(sizes[name] for name in newest - older) < 0.25 * sum(sizes.values())


class Diverges(ppo.Learn):
    def update(self, inputs, columns, command):
        poison = torch.nan if self.optimizer.steps >= 5 else 1
        return super().update(inputs, columns | {"advantage": columns["advantage"] * poison}, command)


def test_a_nan_loss_fails_the_run_and_reaches_no_file(tmp_path):
    config = config_for("ppo", every_updates=1, type=dataclasses.replace(ppo.PPO, learn=Diverges))
    with pytest.raises(MusterError, match=r"learner on .*NaN or infinite from update"):
        train(config, dir="run", serial=True)

    files = list((tmp_path / "run").rglob("*.safetensors"))
    assert {"checkpoints", "snapshots", "run"} <= {path.parent.name for path in files}
    assert all(np.isfinite(array).all() for path in files for array in load_file(path).values())


def test_a_learner_that_finds_the_disk_full_stops_the_run_and_it_resumes(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    with Turns(config_for("dqn"), tmp_path / "run") as turns, monkeypatch.context() as patch:
        turns.run(until=lambda: turns.ledger.version == 5)
        patch.setattr("os.fsync", full)
        with pytest.raises(Fatal):
            turns.run()
        assert "The disk is full" in turns.housekeeper.finish().error

    assert not list((tmp_path / "run").rglob("*.partial"))
    assert train(config_for("dqn"), dir="run", serial=True, resume=True)["updates"] == 45
