"""Ratings and the pool, on made-up games."""

import random
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.commander.commander import Commander
from muster.commander.ledger import Ledger
from muster.commander.ratings import fit_ratings
from muster.core.protocol.messages import Record
from tests.support.commands import SPACES, answers, plan_for, worker_state


@given(st.lists(st.integers(-400, 400), min_size=1, max_size=6))
def test_ratings_are_those_that_the_games_were_drawn_from(others):
    true = dict(zip("abcdefg", [0, *others], strict=False))
    wins = {pair: round(10**6 / (1 + 10 ** ((true[pair[1]] - true[pair[0]]) / 400))) for pair in combinations(true, 2)}
    pairs = [(*pair, Record(wins=won - 500, draws=1000, losses=10**6 - won - 500)) for pair, won in wins.items()]
    assert fit_ratings(list(true), pairs) == pytest.approx(true, abs=0.2)


def test_in_a_cycle_all_are_rated_alike():
    pairs = [(winner, loser, Record(wins=100)) for winner, loser in ("ab", "bc", "ca")]
    assert fit_ratings("abc", pairs) == dict(a=0, b=0, c=0)


@pytest.mark.parametrize("seed", range(10))
def test_each_game_counts_once_and_each_opponent_has_its_file_whoever_is_lost(seed):
    rng, league = random.Random(seed), dict(size=3, add_every_steps=80, opponents=["random"], opponents_per_batch=3)
    plan, names = plan_for(league=league, stop=dict(env_steps=1200)), ["learner", "collector-0", "collector-1"]
    commander, against_random, seen = Commander(plan, Ledger(run="a", spaces=SPACES), 0), 0, set()
    while not (ledger := commander.ledger).ended:
        commander.add(name := rng.choice(names), worker_state(name))
        if (task := commander.next_task(name)) is None:
            continue
        opponents = getattr(task, "opponents", [])
        assert {each.snapshot for each in opponents} <= {None, *ledger.snapshots.values()}
        assert task.kind != "steps" or sum(each.share for each in opponents) == pytest.approx(0.2)
        seen |= {each.name for each in opponents}
        for result in answers(task, rng):
            if (fate := rng.random()) < 0.05:
                commander.remove(name, is_lost=True)
            elif fate < 0.1:
                commander = Commander(plan, Ledger.model_validate_json(commander.ledger.model_dump_json()), 0)
            if result.kind == "collected" and result.steps:
                games = {each.name: Record(losses=1) for each in opponents}
                result = result.model_copy(update=dict(episodes=3, games=games))
            for _ in range(2):
                against_random += bool(commander.accept(name, result)) and "random" in getattr(result, "games", {})
    standings = ledger.league
    assert (standings.games, standings.opponents[0].games) == (ledger.episodes, against_random) and len(seen) > 3
    first, middle, last = (member.version for member in standings.members)
    assert (first, last) == (0, 30) and 0 < middle < 30 and len(ledger.snapshots) <= 5
