"""The commander against workers that die, on a network that loses, repeats and reorders what they say."""

import random
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from muster.commander.commander import Commander
from muster.commander.ledger import Ledger
from tests.support.commands import SPACES, answers, plan_for, worker_state


@given(st.integers(0, 10**6), st.integers(0, 2), st.booleans(), st.integers(1, 500))
def test_every_accepted_step_is_learned_from_once(seed, max_lag, deterministic, budget):
    rng, now = random.Random(seed), 0.0
    plan = plan_for(max_lag=max_lag, stop=dict(env_steps=budget), system=dict(deterministic=deterministic))
    names = ["learner", "collector 0", "collector 1"]
    commander = Commander(plan, Ledger(run="a", spaces=SPACES), now)
    network, holding = [], {name: set() for name in names}
    accepted, collected_with, issued_with, lessons, scored = Counter(), {}, {}, [], []

    for _ in range(50_000):
        if commander.ledger.ended:
            break
        commander.tick(now := now + rng.random() / 4)
        commander.expire()
        name, dice = rng.choice(names), rng.random()
        if dice < 0.005:  # the coordinator dies, and a new one reads the journal
            commander = Commander(plan, Ledger.model_validate_json(commander.ledger.model_dump_json()), now)
        elif dice < 0.02:  # a worker dies, though what it has said may still arrive
            commander.remove(name)
            holding[name].clear()
        elif dice < 0.5:
            commander.add(name, worker_state(name))
            holding[name] &= {result.task for _, result in network}
            commander.renew(name, holding[name], is_complete=True)
            if (task := commander.next_task(name)) is not None and rng.random() < 0.9:
                assert task.id not in issued_with
                assert task.kind in ("learn", "save") or task.snapshot == commander.ledger.snapshots[task.version]
                holding[name].add(task.id)
                issued_with[task.id] = getattr(task, "version", None)
                network += [(name, result) for result in answers(task, rng)]
        elif network:
            index = rng.randrange(len(network)) if rng.random() < 0.3 else 0
            sender, result = network[index] if rng.random() < 0.2 else network.pop(index)
            if rng.random() < 0.9 and (outcome := commander.accept(sender, result)):
                if result.kind == "collected" and result.steps:
                    assert result.fragment not in accepted
                    accepted[result.fragment], collected_with[result.fragment] = result.steps, issued_with[result.task]
                lessons += [outcome.lesson] if outcome.lesson else []
                scored += result.returns if result.kind == "played" else []
        assert commander.has_work_for_collectors or not any(map(commander.next_task, names[1:]))
        assert len(commander.ledger.evaluations_due) <= 2
        assert len(commander.ledger.snapshots) <= max_lag + 4

    ledger = commander.ledger
    assert (ledger.ended, ledger.stop_reason) == (True, "env_steps")
    assert ledger.env_steps == accepted.total() == budget
    assert sorted(name for lesson in lessons for name in lesson.fragments) == sorted(accepted)
    assert [lesson.version for lesson in lessons] == list(range(1, ledger.version + 1))
    for lesson in lessons:
        assert {collected_with[name] for name in lesson.fragments} == {max(0, lesson.version - 1 - max_lag)}
    assert (ledger.last_score.version, ledger.best_score.mean_return) == (ledger.version, max(scored))
