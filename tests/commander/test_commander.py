import random

import pytest

from muster.commander.batches import thin_batch_warning
from muster.commander.commander import Commander
from muster.commander.ledger import Ledger
from muster.core.protocol.messages import Collected, Failed
from tests.support.commands import SPACES, answers, plan_for, worker_state

FIRST, SECOND = "collector 0", "collector 1"


def started(**options):
    """A commander with a learner, two collectors, and version 0."""
    commander = Commander(plan_for(**options), Ledger(run="a", spaces=SPACES), now=0)
    for name in ("learner", FIRST, SECOND):
        commander.add(name, worker_state(name))
    finish(commander, "learner")
    return commander


def finish(commander, name):
    task = commander.next_task(name)
    for result in answers(task, random.Random(0)):
        commander.accept(name, result)
    return task


def collected(task, steps, **fields):
    return Collected(task=task.id, fragment=f"fragments/{task.id}-0.safetensors", steps=steps, **fields)


@pytest.mark.parametrize("max_lag", [0, 1, 3])
def test_collectors_are_held_back_while_the_learner_stands_still(max_lag):
    commander = started(steps=40, max_lag=max_lag)
    for _ in range(2 * (max_lag + 1)):
        finish(commander, FIRST)
    assert commander.next_task(FIRST) is None
    assert commander.ledger.env_steps == 40 * (max_lag + 1)
    finish(commander, "learner")
    assert commander.next_task(FIRST).version == 1


def test_shares_follow_each_collectors_speed():
    commander = started(steps=400)
    for name, seconds in ((FIRST, 1.0), (SECOND, 3.0)):
        task = commander.next_task(name)
        commander.accept(name, collected(task, task.steps, seconds={"env": seconds, "waiting": 50.0}))
    assert [commander.next_task(name).steps for name in (SECOND, FIRST)] == [100, 300]


def test_two_reports_in_quick_succession_do_not_inflate_a_speed():
    commander = started(steps=400)
    for seconds in (2.0, 0.001):
        task = commander.next_task(FIRST)
        commander.accept(FIRST, collected(task, 200, seconds={"env": seconds}))
    assert commander.workers[FIRST].steps_per_second == pytest.approx(400 / 2.001, rel=0.25)


def test_the_first_collectors_to_come_leave_room_for_those_that_are_expected():
    assert started(steps=400, system=dict(collectors=20)).next_task(FIRST).steps == 20


def test_a_collector_that_has_gone_no_longer_counts_in_the_shares():
    commander = started(steps=400, system=dict(collectors=1))
    for name in (FIRST, SECOND):
        task = commander.next_task(name)
        commander.accept(name, collected(task, task.steps, seconds={"env": 1.0}))
    commander.remove(SECOND)
    assert commander.next_task(FIRST).steps == 400


def test_a_heartbeat_renews_only_the_leases_that_it_names_and_only_the_remainder_is_redone():
    commander = started(steps=40, max_lag=0)
    dropped, kept = commander.next_task(FIRST), commander.next_task(FIRST)
    commander.accept(FIRST, collected(dropped, 5, done=False))
    commander.tick(8)
    commander.renew(FIRST, [kept.id])
    commander.tick(11)
    commander.expire()

    assert commander.next_task(SECOND).steps == dropped.steps - 5
    assert commander.accept(FIRST, collected(dropped, 15, part=1)) is None
    assert commander.accept(FIRST, collected(kept, kept.steps)) is not None
    assert commander.ledger.env_steps == 5 + kept.steps


def test_a_result_that_does_not_answer_its_task_is_ignored():
    commander = started()
    task = commander.next_task(FIRST)
    assert commander.accept(SECOND, collected(task, task.steps)) is None
    assert commander.accept(FIRST, collected(task, task.steps + 1)) is None
    assert commander.ledger.env_steps == 0


def test_three_errors_on_one_task_fail_the_run_with_the_first():
    commander = started()
    finish(commander, FIRST), finish(commander, FIRST)
    lessons = []
    for error in ("the cause", "a consequence", "another"):
        assert commander.phase == "running"
        lessons.append((task := commander.next_task("learner")).lesson)
        commander.accept("learner", Failed(task=task.id, error=error))

    assert lessons[0] == lessons[1] == lessons[2]
    assert (commander.phase, commander.ledger.stop_reason) == ("ended", "failed")
    assert commander.ledger.failure.cause.startswith("learner: the cause")


def test_an_interrupted_run_is_checkpointed_but_does_not_wait_long_for_a_collector():
    commander = started(max_lag=0)
    finish(commander, FIRST), finish(commander, FIRST), finish(commander, "learner")
    commander.next_task(FIRST)
    commander.interrupt(signal=2)

    assert commander.next_task(SECOND) is None
    assert finish(commander, "learner").kind == "save"
    assert (commander.phase, commander.ledger.checkpoints[0].version) == ("stopping", 1)
    commander.tick(5)
    commander.expire()
    assert commander.phase == "ended"


def test_a_batch_spread_too_thin_gets_a_warning():
    envs = started().speeds.envs
    assert thin_batch_warning(plan_for(steps=64), envs) is None
    assert "63 steps is spread over 4 envs" in thin_batch_warning(plan_for(steps=63), envs)
