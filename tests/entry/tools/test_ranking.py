"""`muster compare`."""

import json
from itertools import product
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.core.data.folder import write_json
from muster.entry import ConfigError
from muster.entry.tools.ranking import chance_of_beating, describe, interquartile_mean, interval, rank

SCORES = st.lists(st.integers(-5, 5), min_size=1, max_size=12)


@given(SCORES, SCORES)
def test_the_statistics_are_those_of_the_paper(first, second):
    middle = sorted(first)
    for _ in range(len(first) // 4):
        middle = middle[1:-1]
    assert interquartile_mean(np.array(first)) == pytest.approx(fmean(middle))
    wins = fmean(1 if x > y else 0.5 if x == y else 0 for x, y in product(first, second))
    assert chance_of_beating(np.array(first), np.array(second)) == pytest.approx(wins)


def test_most_intervals_hold_the_true_value():
    draws = np.random.default_rng(1).normal(size=(200, 12))
    assert 0.88 < fmean(low < 0 < high for low, high in (interval(interquartile_mean, each) for each in draws)) < 0.99


def write_runs(folder, gamma, scores, stop_reason="env_steps", env="CartPole-v1"):
    for seed, score in enumerate(scores):
        (run := folder / f"gamma-{gamma}" / f"seed-{seed}").mkdir(parents=True)
        write_json(run / "config.json", dict(name="pole", seed=seed, env=dict(id=env), policy=dict(gamma=gamma)))
        write_json(run / "summary.json", dict(stop_reason=stop_reason, final_eval_score=score, best_eval_return=999))
        (run / "metrics.jsonl").write_text(
            json.dumps(dict(kind="eval", env_steps=1, seconds=1, eval_return=-score)) + "\n"
        )


def test_groups_are_ranked_by_their_final_evaluations_with_a_verdict_for_each_pair(tmp_path):
    write_runs(tmp_path, 0.9, [1, 2, 3, 4, 100, 2, 3, 3])
    write_runs(tmp_path, 0.95, [10, 11, 12, 13, 14, 15, 16, 17])
    write_runs(tmp_path, 0.99, [50, 60])
    write_runs(tmp_path, 0.5, [70], "interrupted")
    ranking = rank([tmp_path], None)
    assert [(group["name"][-4:], group["iqm"]) for group in ranking["groups"]] == [
        ("0.99", 55),
        ("0.95", 13.5),
        ("=0.9", 2.75),
    ]
    assert [pair["verdict"] for pair in ranking["pairs"]] == ["too few seeds to tell"] * 2 + ["a clear difference"]
    assert ranking["pairs"][2]["probability"] == 7 / 8 and "has not run to its end" in describe(ranking)
    assert rank([tmp_path], "eval_return")["groups"][0]["iqm"] == -2.75
    assert [group["iqm"] for group in rank([tmp_path], "-eval_return")["groups"]] == [55, 13.5, 2.75]
    with pytest.raises(ConfigError, match=r"No run can be ranked.\n.* has not run to its end"):
        rank([tmp_path / "gamma-0.5"], None)


def test_a_dozen_groups_take_a_line_each_that_names_the_ranks_which_it_clearly_beats(tmp_path):
    for group in range(12):  # in pairs that are almost alike
        write_runs(tmp_path, group, [100 * (group // 2) + group % 2 + 10 * seed for seed in range(5)])
    _, _, *rows = describe(rank([tmp_path], None)).splitlines()
    assert [row.split()[-1] for row in rows[::2]] == ["3-12", "5-12", "7-12", "9-12", "11-12", "none"]
    assert len(rows) == 12 and "gamma=11" in rows[0] and " 60% (" in rows[0] and " 100% (" in rows[1]


def test_a_run_that_breaks_its_constraints_is_left_out_however_well_it_scores(tmp_path):
    write_runs(tmp_path, 0.9, [1, 100])
    summary = tmp_path / "gamma-0.9" / "seed-1" / "summary.json"
    write_json(summary, json.loads(summary.read_text()) | dict(meets_constraints=False))
    ranking = rank([tmp_path], None)
    assert ranking["groups"][0]["scores"] == [1] and "meets policy.constraints" in describe(ranking)


def test_each_env_has_its_own_table_and_no_pair_spans_two(tmp_path):
    write_runs(tmp_path / "pole", 0.9, [1, 2])
    write_runs(tmp_path / "pole", 0.99, [3, 4])
    write_runs(tmp_path / "swing", 0.9, [-100, -200], env="Pendulum-v1")
    ranking = rank([tmp_path / "pole", tmp_path / "swing"], None)
    assert [(group["env"], group["iqm"]) for group in ranking["groups"]] == [
        ("CartPole-v1", 3.5),
        ("CartPole-v1", 1.5),
        ("Pendulum-v1", -150),
    ]
    assert [pair["env"] for pair in ranking["pairs"]] == ["CartPole-v1"]
    assert describe(ranking).count("interquartile mean") == 2


@pytest.mark.parametrize("file", ["config.json", "summary.json", "metrics.jsonl"])
@pytest.mark.parametrize("damage", [None, "{"])
def test_a_bad_folder_is_named_and_left_out(file, damage, tmp_path):
    write_runs(tmp_path, 0.9, [1, 2])
    good, bad = sorted((tmp_path / "gamma-0.9").iterdir())
    (bad / file).unlink()
    if damage:
        (bad / file).write_text(damage)
    (tmp_path / "notes.txt").touch()
    ranking = rank([good, bad, tmp_path / "notes.txt"], None)
    assert [group["runs"] for group in ranking["groups"]] == [[str(good)]]
    assert str(bad) in describe(ranking) and "notes.txt" in describe(ranking)


def test_a_misspelt_folder_is_refused(tmp_path):
    write_runs(tmp_path, 0.9, [1, 2])
    with pytest.raises(ConfigError, match=r"gama-0\.99 is not a folder"):
        rank([tmp_path / "gamma-0.9", tmp_path / "gama-0.99"], None)
