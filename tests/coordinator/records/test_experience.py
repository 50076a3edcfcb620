"""A run keeps each accepted step once, and gives it back as episodes."""

import csv
import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from muster.coordinator import housekeeper
from muster.coordinator.records import keeper
from muster.core.data.episodes import Episode, _Stream
from muster.core.data.fragment import End
from muster.entry import ConfigError, MusterError, episodes, train
from muster.entry.commands.watching import app
from tests.support.agents import Signal
from tests.support.counting import Count, length_of
from tests.support.hosting import small_config
from tests.support.turns import Turns


def counting(env_steps=640, **sections):
    config = small_config(dict(factory=Count, info_keys=["step"]), envs=3, env_steps=env_steps)
    return config | dict(checkpoint=dict(every_updates=1)) | sections


def names(path="run"):
    return Counter(tuple(row) for each in episodes(path) for row in each["observation"][:-1].tolist())


def command(*words):
    return CliRunner().invoke(app, ["episodes", *words], catch_exceptions=False)


@pytest.fixture
def at_every_turn(monkeypatch):
    monkeypatch.setattr(housekeeper, "_KEEP_SECONDS", 0)


def test_episodes_are_whole_across_batches_and_only_the_last_are_cut(tmp_path):
    result = train(counting(), dir="run", serial=True)
    kept = list(episodes("run"))
    assert sum(len(each["reward"]) for each in kept) == result.kept_steps == 640
    for each in kept:
        episode, steps = each["observation"][0, 0], len(each["reward"])
        assert each["observation"].tolist() == [[episode, step, 0] for step in range(steps + 1)]
        assert (each["reward"] == each["action"] + 1).all() and each["info"]["step"].tolist() == [*range(1, steps + 1)]
        assert each["end"] == ("cut" if steps < length_of(episode) else "truncated" if episode % 2 else "terminated")
    assert sum(each["end"] != "cut" for each in kept) == result.episodes >= len(kept) - 3
    assert len(list((tmp_path / "run" / "fragments").iterdir())) <= 2


def test_actions_are_as_the_env_got_them_and_rewards_are_raw():
    got = []

    class Noting(gymnasium.Wrapper):
        def step(self, action):
            answer = super().step(action)
            got.append((action[0], answer[1]))
            return answer

    policy = dict(reward_scale=0.1, collect=dict(steps=64, initial_std=3.0))
    train(small_config(dict(id="Pendulum-v1", wrappers=[Noting]), policy, envs=1), dir="run", serial=True)
    (kept,) = episodes("run")
    assert kept["action"][:, 0].tolist() == [action for action, _ in got] and kept["action"].max() == 2
    assert kept["reward"] == pytest.approx([reward for _, reward in got], rel=1e-6)


@pytest.mark.parametrize("crash_in", ["write_whole", "sync_descriptor", None])
def test_a_crash_at_any_point_leaves_each_step_in_the_store_once(crash_in, tmp_path, monkeypatch, at_every_turn):
    class Crash(BaseException):
        pass

    def crash(*arguments, **options):
        raise Crash

    for life, version in enumerate((1, 4, 7)):
        with Turns(counting(), tmp_path / "run", resume=life > 0) as turns, monkeypatch.context() as patch:
            turns.run(until=lambda version=version: turns.ledger.version >= version)
            assert names().total() == turns.ledger.env_steps  # it can be read while it is live
            patch.setattr(turns.housekeeper, "update", lambda: None)
            turns.run(until=lambda kept=turns.ledger.env_steps: turns.ledger.env_steps > kept)
            if crash_in:
                patch.setattr(keeper, crash_in, crash)
                with pytest.raises(Crash):
                    housekeeper.Housekeeper.update(turns.housekeeper)
    with Turns(counting(), tmp_path / "run", resume=True) as turns:
        turns.run()
    assert names().total() == len(names()) == 640


def test_steps_that_a_checkpoint_has_are_kept_though_a_power_cut_takes_all_fragments(tmp_path):
    with Turns(counting(), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 3)
    for path in (tmp_path / "run" / "fragments").iterdir():
        path.unlink()
    with Turns(counting(), tmp_path / "run", resume=True) as turns:
        status = turns.run()
    assert 640 - status.dropped_steps <= names().total() == len(names()) == status.kept_steps


@pytest.mark.parametrize("cause", ["experience.max_bytes", "nearly full"])
def test_without_room_it_stops_growing_and_training_goes_on(cause, tmp_path, monkeypatch, at_every_turn):
    if cause == "nearly full":
        usage = lambda path: SimpleNamespace(free=keeper.DISK_RESERVE_BYTES + 10**6 * (len(list(path.iterdir())) < 2))  # noqa: E731
        monkeypatch.setattr(shutil, "disk_usage", usage)
    with Turns(counting(experience=dict(max_bytes=1e9 if cause == "nearly full" else 2e4)), tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 1)
        status = turns.run()
    assert status.stop_reason == "env_steps" and 0 < names().total() == status.kept_steps < 640
    assert [cause in text for text in status.warnings] == [True]
    assert sum(path.stat().st_size for path in (tmp_path / "run" / "experience").iterdir()) <= 2e4


def test_a_run_that_keeps_nothing_has_no_store_and_says_why(tmp_path):
    train(counting(64, experience=dict(max_bytes=0)), dir="run", serial=True)
    assert not (tmp_path / "run" / "experience").exists()
    with pytest.raises(ConfigError, match=r"has kept no steps.*max_bytes is 0"):
        episodes("run")
    with pytest.raises(ConfigError, match="There is no run"):
        episodes("elsewhere")


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(counting(), dir=(path := tmp_path_factory.mktemp("kept") / "run"), serial=True)
    return path


@pytest.fixture
def store(finished, tmp_path):
    return Path(shutil.copytree(finished, tmp_path / "run"), "experience")


@pytest.mark.parametrize("harm", ["cut short", "flipped", "zeroed"])
def test_a_damaged_store_gives_its_whole_episodes_and_counts_the_rest(harm, store):
    intact = {each["observation"][0, 0]: each for each in episodes("run")}
    data = bytearray((path := store / "00000.steps").read_bytes())
    middle = len(data) // 2
    data[middle : {"cut short": None, "flipped": middle + 1, "zeroed": middle + 5000}[harm]] = {
        "cut short": b"",
        "flipped": bytes([data[middle] ^ 1]),
        "zeroed": bytes(5000),
    }[harm]
    path.write_bytes(data)

    with pytest.warns(UserWarning, match="Left out") as caught:
        kept = list(episodes("run"))
    assert all(np.array_equal(each["action"], intact[each["observation"][0, 0]]["action"]) for each in kept)
    left_out = [int(word) for word in str(caught[0].message).split() if word.isdigit()]
    assert sum(len(each["reward"]) for each in kept) + sum(left_out) == 640
    assert len(kept) > len(intact) * (0.3 if harm == "cut short" else 0.6)


@pytest.mark.parametrize(
    ("harm", "words"),
    [
        (lambda store: (store / "00000.steps").unlink(), "No whole episode is left"),
        (lambda store: (store / "index.json").write_text("{"), "index.json is damaged"),
        (lambda store: (store / "index.json").unlink(), "index.json is missing"),
        (lambda store: (store / "index.json").write_text(json.dumps(dict(format_version=2))), "newer Muster"),
    ],
)
def test_a_store_that_cannot_be_read_is_named_and_a_resume_leaves_it_alone(harm, words, store):
    harm(store)
    with pytest.raises(MusterError, match=words):
        list(episodes("run"))
    before = {path: path.read_bytes() for path in store.glob("*.steps")}
    assert train(counting(704), dir="run", serial=True, resume=True).env_steps == 704
    assert all(path.read_bytes() == data for path, data in before.items())


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans(), st.booleans()), max_size=12), st.randoms())
def test_pieces_in_any_order_and_with_gaps_give_each_step_once(pieces, random):
    stream, first, kept, starts = _Stream(), 0, [], {0}
    for length, ends, is_lost in pieces:
        steps, end = np.arange(first, first + length + 1), End.TERMINATED if ends else End.CUT
        kept += [Episode("", {"step": steps}, steps[:-1], steps[:-1], {}, end, True, 0)] * (not is_lost)
        first += length
        starts |= {first} if ends else set()
    found = []
    for piece in random.sample(kept, len(kept)):
        stream.early[piece.action[0]] = piece
        found += stream.advance()
    found += stream.give_up()
    assert sorted(step for each in found for step in each.action) == [step for each in kept for step in each.action]
    for each in found:
        assert each.observation["step"].tolist() == [*range(each.action[0], each.action[-1] + 2)]
        assert not each.has_start or each.action[0] in starts
        assert not starts & set(each.action[1:])


def test_the_table_has_a_row_for_each_episode(store):
    kept = list(episodes("run"))
    assert len(command("run").output.splitlines()) == len(kept) + 2
    command("run", "--csv", "all.csv")
    rows = list(csv.DictReader(Path("all.csv").read_text().splitlines()))
    assert [(float(row["return"]), row["end"], float(row["final/step"])) for row in rows] == [
        (each["reward"].sum(), each["end"], len(each["reward"])) for each in kept
    ]


class Camera(Count):
    observation_space = spaces.Dict({"arm/view": spaces.Box(0, 255, (40, 40, 3), np.uint8), "seat": spaces.Discrete(2)})

    def show(self):
        return {"arm/view": self.np_random.integers(256, size=(40, 40, 3), dtype=np.uint8), "seat": 1}


@pytest.mark.parametrize(
    ("factory", "preprocess"),
    [(Count, []), (Camera, []), (Count, [dict(type="stack", size=2), dict(type="normalize")])],
)
def test_minari_reads_the_export_without_loss(factory, preprocess):
    minari = pytest.importorskip("minari")
    env = dict(factory=factory, info_keys=["step"])
    train(small_config(env, dict(preprocess=preprocess), env_steps=64), dir="run", serial=True)
    assert ("stack" in command("run", "--minari", "my data").output) == bool(preprocess)
    for theirs, ours in zip(minari.MinariDataset("my data/data"), episodes("run"), strict=True):
        shown = theirs.observations["arm%2Fview"] if factory is Camera else theirs.observations
        assert np.array_equal(shown, ours["observation"]["arm/view"] if factory is Camera else ours["observation"])
        assert (theirs.actions == ours["action"]).all() and (theirs.rewards == ours["reward"]).all()
        assert (theirs.infos["step"][1:] == ours["info"]["step"]).all()
        assert theirs.terminations[-1] == (ours["end"] == "terminated") != theirs.truncations[-1]


def test_with_several_agents_each_has_its_own_episodes():
    train(small_config(dict(factory=Signal), dict(model=dict(central_critic=True))), dir="run", serial=True)
    assert Counter(each["group"] for each in episodes("run")) == dict(speaker=128, listener=128)
    assert "128 episodes" in command("run", "--group", "speaker").output
    with pytest.raises(ConfigError, match="Give --group"):
        command("run", "--minari", "data")


def clone(env, **policy):
    policy = dict(type="bc", demonstrations="data", eval=dict(every_steps=None)) | policy
    return dict(env=env, policy=policy, stop=dict(updates=2))


def test_an_export_of_preprocessed_steps_is_not_preprocessed_again():
    pytest.importorskip("minari")
    preprocess = [dict(type="delta")]
    train(small_config(dict(factory=Count), dict(preprocess=preprocess), env_steps=64), dir="run", serial=True)
    command("run", "--minari", "data")
    with pytest.raises(ConfigError, match=r"have been through policy\.preprocess"):
        train(clone(dict(factory=Count), preprocess=preprocess), serial=True)


@pytest.mark.parametrize("every_steps", [None, 1000])
def test_an_export_keeps_the_order_of_a_dict_action(every_steps):
    pytest.importorskip("minari")

    class Car(Count):
        action_space = spaces.Dict(throttle=spaces.Box(0, 1, (1,)), brake=spaces.Discrete(2))

        def pay(self, action):
            return 0

    train(small_config(dict(factory=Car), env_steps=64), dir="run", serial=True)
    command("run", "--minari", "data")
    train(clone(dict(factory=Car), eval=dict(every_steps=every_steps, episodes=1)), dir="clone", serial=True)
    assert train(small_config(dict(factory=Car), dict(init_from="clone"), env_steps=64), serial=True).updates
