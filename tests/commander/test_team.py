"""How the commander leads several learners."""

import random

import pytest

from muster.commander.commander import Commander
from muster.commander.leases import WorkerState
from muster.commander.ledger import Ledger
from muster.core.protocol.messages import Failed, Followed, Notes
from tests.support.commands import SPACES, answers, plan_for, worker_state


def with_learners(*names):
    commander = Commander(plan_for(system=dict(learners=2, collectors=1)), Ledger(run="a", spaces=SPACES), now=0)
    for name in names:
        commander.add(name, WorkerState(name, "learner", None))
    return commander


def answer(task):
    return answers(task, random.Random(0))[-1]


def test_learning_waits_for_a_whole_team_and_a_surplus_learner_stands_by():
    assert with_learners("a").next_task("a") is None
    commander = with_learners("a", "b", "c")
    second, spare, first = map(commander.next_task, "bca")

    assert spare is None and first.lesson == second.lesson
    assert [(task.place.rank, task.place.members) for task in (first, second)] == [(0, ["a", "b"]), (1, ["a", "b"])]


def test_only_rank_0_publishes_and_the_next_task_waits_for_all():
    commander = with_learners("a", "b")
    first, second = map(commander.next_task, "ab")
    assert commander.accept("b", answer(second)) is None
    assert commander.accept("a", Followed(task=first.id)) is None
    commander.accept("a", answer(first))
    commander.add("collector 0", worker_state("collector 0"))
    for result in answers(commander.next_task("collector 0"), random.Random(0)):
        commander.accept("collector 0", result)

    assert commander.next_task("a") is None
    commander.accept("b", Followed(task=second.id))
    task = commander.next_task("a")
    assert (task.lesson.version, task.place) == (1, first.place)


def let_lease_expire(commander, first, second):
    commander.tick(9)
    commander.renew("a", [first.id])
    commander.tick(11)
    commander.expire()


@pytest.mark.parametrize(
    ("mishap", "members"),
    [
        (lambda commander, first, second: commander.remove("b"), ["a", "c"]),
        (lambda commander, first, second: commander.accept("b", Failed(task=second.id, error="no")), ["a", "b"]),
        (lambda commander, first, second: commander.renew("b", [], is_complete=True), ["a", "b"]),
        (let_lease_expire, ["a", "b"]),
    ],
    ids=["gone", "failed", "reply lost", "expired"],
)
def test_when_one_drops_its_task_all_begin_again_in_a_new_group(mishap, members):
    commander = with_learners("a", "b", "c")
    first, second = map(commander.next_task, "ab")
    commander.swap_notes(Notes(task=second.id, given={"address": "old"}))
    assert commander.swap_notes(Notes(task=first.id, wanted=["address", "more"])) == {"address": "old"}
    mishap(commander, first, second)

    assert commander.swap_notes(Notes(task=first.id)) is None
    assert commander.accept("a", answer(first)) is None
    again = commander.next_task("a")
    assert (again.lesson, again.place.members) == (first.lesson, members)
    assert again.place.group != first.place.group
    assert commander.swap_notes(Notes(task=again.id, wanted=["address"])) == {}


def test_errors_that_follow_from_a_death_do_not_fail_the_run_but_three_others_do():
    commander = with_learners("a", "b")
    for _ in range(5):
        commander.accept("a", Failed(task=commander.next_task("a").id, error="lost touch"))
        commander.remove("b", is_lost=True)
        commander.add("b", WorkerState("b", "learner", None))
    for _ in range(3):
        assert commander.phase == "running"
        first, second = map(commander.next_task, "ab")
        commander.accept("b", Failed(task=second.id, error="the cause"))
        commander.accept("a", Failed(task=first.id, error="lost touch"))
    assert commander.ledger.failure.cause.startswith("b: the cause")
