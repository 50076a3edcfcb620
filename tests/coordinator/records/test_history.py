"""Reading `metrics.jsonl` while it is written, in bounded memory."""

import json
import math
from contextlib import closing

import numpy as np
import pytest

from muster.commander.ledger import Ledger
from muster.coordinator.dashboard import curves
from muster.coordinator.records.history import MAX_METRICS, History
from muster.coordinator.records.metrics import Metrics
from muster.core.data.folder import RunFolder


def row(number, kind="learn", **metrics):
    return dict(kind=kind, env_steps=100 * number, seconds=2.0 * number, **metrics)


def append(path, *rows, raw=""):
    with path.open("a") as file:
        file.write("".join(json.dumps(row) + "\n" for row in rows) + raw)


def read(history):
    while history.advance():
        pass
    return history.series()


@pytest.fixture
def path(tmp_path):
    return RunFolder(tmp_path).metrics


@pytest.fixture
def history(path):
    return History(path, 16, lambda name: name != "unwanted")


def test_a_short_run_is_kept_row_for_row(path, history):
    append(path, row(1, loss=3.0, unwanted=1), row(1, "eval", eval_return=9, seeds=[1]), row(2), row(4, loss=1.0))
    found = read(history)
    assert set(found) == {"loss", "eval_return"}
    loss = found["loss"]
    assert [loss.env_steps.tolist(), loss.seconds.tolist(), loss.mean.tolist()] == [[100, 400], [2, 8], [3, 1]]
    assert history.throughput().mean.tolist() == [50, 50]


def test_a_long_run_keeps_each_spike_however_its_rows_arrive(path, history):
    rng = np.random.default_rng(0)
    losses = rng.normal(size=7168)
    losses[[1234, 5000]] = 1e6, -1e6
    for numbers in np.split(np.arange(losses.size), [1, 15, 16, 17, 33, 600]):
        append(path, *(row(int(number), loss=losses[number]) for number in numbers))
        found = read(history)["loss"]
        assert found.mean.size <= 16

    buckets = losses.reshape(14, 512)
    np.testing.assert_allclose(found.mean, buckets.mean(axis=1))
    np.testing.assert_array_equal([found.low, found.high], [buckets.min(axis=1), buckets.max(axis=1)])
    np.testing.assert_allclose(found.env_steps, 100 * (255.5 + 512 * np.arange(14)))
    np.testing.assert_allclose(history.throughput().mean, 50)


def test_a_long_file_is_read_in_parts_and_only_once(path, history):
    append(path, *(row(number, loss=1.0, padding="x" * 1000) for number in range(2048)))
    assert history.advance() and 0 < history.share_read < 0.5
    read(history)
    path.write_text(path.read_text().replace('"loss": 1.0', '"loss": 5.0', 2047))
    assert (set(read(history)["loss"].high), history.share_read) == ({1.0}, 1)


def test_a_long_file_is_sketched_from_end_to_end_until_all_of_it_is_read(path, monkeypatch):
    monkeypatch.setattr(curves, "_READ_SECONDS", 0)
    append(path, *(row(n, loss=1e6 if n == 4321 else 1.0, padding="x" * 1000) for n in range(8192)))
    source = curves.Curves(path)

    first = source.latest()
    steps = first["metrics"]["loss"]["env_steps"]
    assert first["share_read"] < 0.1 and steps == sorted(steps) and steps[0] < 1000 and steps[-1] > 815_000

    last = next(latest for latest in iter(source.latest, None) if latest["share_read"] == 1)
    assert max(last["metrics"]["loss"]["high"]) == 1e6


def test_half_a_line_waits_for_its_rest(path, history):
    line = json.dumps(row(2, loss=2.0)) + "\n"
    append(path, row(1, loss=1.0), raw=line[:30])
    assert (read(history)["loss"].mean.tolist(), history.share_read) == ([1], 1)
    append(path, raw=line[30:])
    assert read(history)["loss"].mean.tolist() == [1, 2]


def test_a_resumed_run_that_cuts_half_a_line_off_continues_the_curve(tmp_path, path, history):
    append(path, row(1, loss=1.0, version=1), raw=json.dumps(row(2, loss=99.0)))
    read(history)
    with closing(Metrics(RunFolder(tmp_path), Ledger(run="a", version=1), [])) as metrics:
        metrics.write(row(2, loss=2.0), json.dumps(row(2, loss=2.0)))
    assert read(history)["loss"].mean.tolist() == [1, 2]


def test_what_is_no_finite_number_is_passed_over(path, history):
    odd = [math.nan, math.inf, -math.inf, None, "7", [7], True]
    append(path, *(row(1, loss=value) for value in odd), dict(kind="learn", loss=7), raw='\0\0\n{"kind\n\n[1]\n')
    append(path, row(2, loss=2.0))
    assert read(history)["loss"].mean.tolist() == [2]


def test_a_file_may_be_missing_or_start_again(path, history):
    assert read(history) == {} and history.throughput().mean.size == 0
    append(path, row(1, loss=1.0), row(2, loss=2.0))
    read(history)
    path.unlink()
    append(path, row(1, kl=3.0))
    assert set(read(history)) == {"kl"}


def test_a_file_that_is_replaced_by_a_longer_one_is_read_anew(path, history):
    append(path, row(1, loss=1.0))
    read(history)
    path.unlink()
    append(path, row(1, loss=2.0), row(2, loss=3.0))
    assert read(history)["loss"].mean.tolist() == [2, 3]


def test_ever_new_names_do_not_fill_the_memory(path, history):
    append(path, *(row(number, **{f"name{number}": 1}) for number in range(MAX_METRICS + 1)))
    assert 0 < len(read(history)) <= MAX_METRICS and history.has_left_out


def test_the_envs_info_leaves_room_for_a_loss_that_comes_later(path, history):
    append(path, row(1, **{f"info/{number}": 1 for number in range(MAX_METRICS)}))
    read(history)
    append(path, row(2, loss=1.0))
    assert "loss" in read(history) and not history.has_left_out


def test_a_learner_that_catches_up_leaves_a_dip_in_the_speed_and_no_spike(path, history):
    collected, learned = [1, 2, 3, 4, 5, 21, 22, 23], [1, 2, 3, 20, 20.01, 21, 22, 23]
    for number, (full, seconds) in enumerate(zip(collected, learned, strict=True), 1):
        append(path, row(number, lag=1) | {"seconds": seconds, "seconds/collected": full})
    read(history)
    assert history.throughput().mean.round().tolist() == [100, 100, 100, 12, 12, 100]


def test_a_run_without_env_steps_is_drawn_against_its_updates(tmp_path):
    rows = [dict(kind="learn", env_steps=0, seconds=1, updates=250 * version, loss=1) for version in (1, 2)]
    (path := tmp_path / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    history = History(path, 8, lambda name: name == "loss")
    history.advance()
    assert history.counts_updates and history.series().keys() == {"loss"}
    assert history.series()["loss"].env_steps.tolist() == [250, 500]
