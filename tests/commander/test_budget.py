"""Every call of an env is counted, and `stop.simulator_steps` is never passed. The env keeps its own count."""

import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from muster.commander.commander import Commander
from muster.commander.ledger import Ledger
from muster.core.protocol.messages import Calls
from muster.entry import MusterError, train
from muster.policy.runtime.experiment import Experiment
from tests.support.commands import SPACES, answers, plan_for, worker_state
from tests.support.games import RockPaperScissors
from tests.support.hosting import small_config
from tests.support.metered import Metered, calls_in, metered_rows
from tests.support.runs import metrics
from tests.support.turns import Turns

EVAL = dict(episodes=3, every_steps=128)
DQN = dict(type="dqn", collect=dict(steps=16, warmup_steps=16), learn=dict(updates_per_step=0.07, batch_size=4))
ES = dict(type="es", collect=dict(population=6), learn={})


def budgeted(tmp_path, env=(), policy=(), steps=500, **kwargs):
    env = dict(factory=Metered, kwargs=dict(meter=str(tmp_path / "meter"), **kwargs)) | dict(env)
    config = small_config(env, dict(eval=EVAL) | dict(policy), envs=3)
    config["system"]["collectors"] = 2
    return config | dict(stop=dict(simulator_steps=steps))


def rows_in(mode):
    return dict(factory=lambda num_envs, **kwargs: metered_rows(num_envs, mode, **kwargs), manager="vector")


@pytest.mark.parametrize(
    ("env", "policy", "kwargs", "least"),
    [
        (dict(max_episode_steps=10), {}, {}, 500),
        ({}, dict(max_lag=1), {}, 500),
        ({}, DQN, dict(fault="raise", fails_at=9, length=30), 300),
        (dict(failure_reward=-1), DQN, dict(fault="reward"), 440),
        ({}, {}, dict(length=None), 500),
        (dict(max_episode_steps=10), ES, {}, 440),
        (rows_in("NextStep"), {}, {}, 480),
        (rows_in("Disabled"), DQN, {}, 480),
    ],
    ids=["limit", "no declared limit", "lost steps", "failed steps", "endless", "es", "vector", "vector with a replay"],
)
def test_the_count_is_the_envs_own_and_within_the_budget(tmp_path, env, policy, kwargs, least):
    result = train(budgeted(tmp_path, env, policy, **kwargs), dir="run", serial=True)

    assert (result.simulator_steps, result.simulator_resets) == calls_in(tmp_path / "meter")
    assert result.stop_reason == "simulator_steps" and least <= result.simulator_steps <= 500
    assert len(result.final_eval["seeds"]) == 3 and metrics(tmp_path / "run", "eval")[-1]["version"] == result.version
    assert bool(result.cut_eval_episodes) == (kwargs == dict(length=None))


@given(st.integers(0, 10**6), st.integers(0, 2), st.booleans(), st.integers(29, 600))
def test_no_order_of_events_passes_the_budget_or_leaves_out_the_final_evaluation(seed, max_lag, deterministic, budget):
    plan = plan_for(max_lag=max_lag, stop=dict(simulator_steps=budget), system=dict(deterministic=deterministic))
    commander, rng = Commander(replace(plan, final_episodes=2), Ledger(run="a", spaces=SPACES), 0), random.Random(seed)
    commander.take_time_limit(7)
    names = ["learner", "collector 0", "collector 1"]
    taken, work = dict.fromkeys(names, 0), {name: [] for name in names}
    for name in names:
        commander.add(name, worker_state(name))
    for _ in range(20_000):
        name = rng.choice(names)
        if (task := commander.next_task(name)) is not None:
            work[name] += [(task, result) for result in answers(task, rng)]
        if work[name] and rng.random() < 0.5:
            task, result = work[name].pop(0)
            if task.kind == "steps" and result.done and result.steps > 1 and rng.random() < 0.3:
                taken[name], result = taken[name] + 1, result.model_copy(update={"steps": result.steps - 1})  # lost
            is_evaluation = task.kind == "evaluation"
            taken[name] += rng.randint(1, task.max_steps) if is_evaluation else getattr(result, "steps", 0)
            commander.count_calls(name, Calls(counter=str(names.index(name)), steps=taken[name], resets=0))
            commander.accept(name, result)
        if commander.ledger.ended:
            break
    ledger = commander.ledger
    assert ledger.ended and ledger.stop_reason == "simulator_steps" and ledger.final_row and not ledger.warnings
    assert sum(taken.values()) == ledger.simulator_steps <= budget and ledger.learned_steps == ledger.env_steps


def test_real_processes_share_one_budget(tmp_path):
    result = train(budgeted(tmp_path, dict(failure_reward=-1), dict(max_lag=1), steps=1500, fault="reward"))
    assert (result.simulator_steps, result.simulator_resets) == calls_in(tmp_path / "meter")
    assert 1400 < result.simulator_steps <= 1500 and result.final_eval


def test_a_leagues_matches_are_paid_from_the_budget():
    class Counted(RockPaperScissors):
        steps = 0

        def step(self, actions):
            Counted.steps += 1
            return super().step(actions)

    config = small_config(dict(factory=Counted), dict(eval=dict(episodes=4, every_steps=64)))
    result = train(config | dict(league=dict(add_every_steps=64), stop=dict(simulator_steps=400)), serial=True)
    assert 300 < Counted.steps == result.simulator_steps <= 400 and result.final_eval


def test_a_resume_takes_no_step_until_the_budget_is_raised(tmp_path):
    for steps in (300, 300, 600):
        result = train(budgeted(tmp_path, steps=steps), dir="run", serial=True, resume=True)
        assert (
            result.simulator_steps == calls_in(tmp_path / "meter")[0] and 0.9 * steps < result.simulator_steps <= steps
        )
        assert result.final_eval["version"] == result.best_version


def test_a_budget_that_a_resume_adds_too_late_says_what_it_left_out(tmp_path):
    config = budgeted(tmp_path, dict(max_episode_steps=10))
    with Turns(config, tmp_path / "run") as turns:
        spent = turns.run(until=lambda: turns.ledger.version == 3).simulator_steps
    result = train(config | dict(stop=dict(simulator_steps=spent + 40)), dir="run", serial=True, resume=True)
    assert result.simulator_steps == spent + 30 and result.final_eval is None
    assert any("too few steps left for the final evaluation" in text for text in result.warnings)


def test_a_budget_too_small_for_the_final_evaluation_is_refused_before_any_step(tmp_path):
    with pytest.raises(MusterError, match=r"simulator_steps is 60.*6 episodes of up to 10 steps"):
        train(budgeted(tmp_path, dict(max_episode_steps=10), steps=60), serial=True)
    assert calls_in(tmp_path / "meter")[0] == 0


def test_a_run_on_stored_steps_needs_a_stop_that_does_not_wait_for_an_evaluation():
    config = dict(env=dict(factory=Metered), policy=dict(type="iql", experience="a"))
    with pytest.raises(MusterError, match=r"Give stop.updates too"):
        Experiment.parse(config | dict(stop=dict(simulator_steps=500, eval_return=1)))


def test_the_steps_of_a_killed_collector_count_once_from_its_heartbeats(tmp_path):
    with Turns(budgeted(tmp_path), tmp_path / "run") as turns:
        doomed = turns.workers["collector-0"]
        turns.run(until=lambda: doomed.holding)
        doomed._service.work()  # whose report is never sent
        doomed._polled_at = -1
        doomed.heartbeat()
        doomed.heartbeat()
        turns.replace("collector-0")
        status = turns.run()
    evaluated = 30 * (len(metrics(tmp_path / "run", "eval")) + 1)
    assert status.env_steps + evaluated < status.simulator_steps == calls_in(tmp_path / "meter")[0] <= 500
