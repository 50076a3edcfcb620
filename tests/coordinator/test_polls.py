from unittest.mock import patch

from muster.commander.commander import Commander
from muster.commander.ledger import Ledger
from muster.coordinator.polls import Parked, Polls
from tests.commander.test_commander import finish
from tests.support.commands import SPACES, plan_for, worker_state


def test_waiting_collectors_are_served_in_order_and_asked_only_while_there_is_work():
    commander = Commander(plan_for(steps=6, max_lag=0), Ledger(run="a", spaces=SPACES), now=0)
    polls, waiting = Polls(commander), {f"collector {rank}": Parked(notes=None) for rank in range(10)}
    commander.add("learner", worker_state("learner"))
    for name, parked in waiting.items():
        commander.add(name, worker_state(name))
        polls.park(name, parked)
    assert polls.serve() == []
    finish(commander, "learner")

    with patch.object(commander, "next_task", wraps=commander.next_task) as asked:
        assert polls.serve() == list(waiting)[:3]
        assert polls.serve() == []
    assert asked.call_count == 3
    assert [parked.woken.is_set() for parked in waiting.values()] == [True] * 3 + [False] * 7
