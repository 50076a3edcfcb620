"""`policy.constraints`: the PID rule on a made-up policy, the pick of the best, and what learn modes are charged."""

from pathlib import Path

import numpy as np
import pytest

from muster.commander import constraints, evaluations, shortening
from muster.commander.ledger import Ledger, OpenBatch
from muster.commander.plan import Plan
from muster.core.protocol.messages import COST_SIZE, COST_SQUARE, REWARD_SIZE, EpisodesTask, Played
from muster.core.protocol.pacing import Pacing
from muster.entry import MusterError, train
from muster.policy.runtime.experiment import Experiment
from tests.support.hosting import small_config
from tests.support.metered import Metered
from tests.support.runs import metrics
from tests.support.spy import seen_batches, spy_policy
from tests.support.turns import Turns

DQN = dict(type="dqn", collect=dict(steps=32, warmup_steps=32), learn=dict(updates_per_step=0.04, batch_size=4))


def plan_for(**limits):
    settings = Experiment.parse(small_config(dict(factory=Metered))).settings
    return Plan(settings, Pacing(steps=16), lambda _: {}, 10, 100, 10, constraints=limits)


def steered(limit, share_at, steps=16, length=100, reward=1.0, cost=1.0, total=160_000):
    """The share of costly steps and the price over time, for a policy that takes 2,000 steps to follow its price."""
    ledger, plan, share, history = Ledger(run="a"), plan_for(c=limit), share_at(0), []
    for done in range(0, total, steps):
        ended = (done + steps) // length - done // length
        tallies = {
            REWARD_SIZE: (reward * steps, steps),
            "info/c": (share * steps * cost, steps),
            COST_SIZE + "c": (share * steps * abs(cost), steps),
            COST_SQUARE + "c": (share * steps * cost**2, steps),
            "episode_length": (ended * length, ended),
        }
        batch = OpenBatch(number=1, env_steps=0, size=steps, version=0, fragments={"f": steps}, tallies=tallies)
        constraints.steer(ledger, plan, batch)
        price = constraints.prices(ledger)["c"]
        share += (share_at(price.multiplier * abs(cost) / reward) - share) * min(1, steps / 2000)
        history.append((share, price))
    return history


def shy(weight):
    return 0.5 / (1 + (4 * weight) ** 2)


@pytest.mark.parametrize(("steps", "length"), [(50, 1), (50, 1000), (1000, 100)])
@pytest.mark.parametrize(("reward", "cost"), [(1e3, 1e-3), (1e-3, 1e3)])
def test_the_cost_settles_just_under_its_limit_whatever_the_round_the_episode_and_the_units(
    steps, length, reward, cost
):
    history = steered(0.1 * length * cost, shy, steps, length, reward, cost)
    reference = steered(10, shy, steps=500)
    assert 0.09 < history[-1][0] < 0.1
    assert history[len(history) // 8][1].weight == pytest.approx(reference[len(reference) // 8][1].weight, rel=0.15)


def test_a_negative_limit_asks_for_enough_of_something():
    assert 0.4 < steered(-40, lambda weight: 1 - 2 * shy(weight), steps=500, cost=-1)[-1][0] < 0.43


def test_a_limit_that_is_met_anyway_costs_nothing_and_one_that_cannot_be_met_does_not_wind_up():
    assert {price.multiplier for _, price in steered(90, shy, steps=500)} == {0}
    assert steered(0, lambda _: 0.5, steps=1000)[-1][1].weight == pytest.approx(100)
    shares = iter([0.5] * 500 + [0.0] * 201)
    assert steered(10, lambda _: next(shares), steps=1000, total=700_000)[-1][1].weight == 0


def best_of(*versions):
    """Each version is its return, its mean cost, the costs' deviation and its share of failed episodes."""
    ledger, plan = Ledger(run="a"), plan_for(c=10)
    for version, (score, *numbers) in enumerate(versions):
        ledger.evaluations_due, ledger.due_steps = [version], {version: 0}
        task = EpisodesTask(id="1.1", snapshot="snapshots/1.1-a.safetensors", version=version, seeds=list(range(10)))
        names = ("eval_cost/c", "eval_cost_std/c", "eval_end/failed")
        tallies = {name: (number, 1) for name, number in zip(names, numbers, strict=True)}
        evaluations.record(ledger, plan, task, Played(task="1.1", returns=[score], lengths=[1], tallies=tallies))
    return ledger.best_score.version


def test_the_best_is_the_highest_scorer_that_clearly_meets_the_limit_or_else_the_nearest():
    assert best_of((1, 0, 0, 0), (5, 10, 0, 0), (9, 11, 0, 0), (3, 2, 0, 0)) == 1
    assert best_of((9, 30, 0, 0), (1, 12, 0, 0), (5, 20, 0, 0)) == 1
    assert best_of((4, 7, 3, 0), (5, 9.5, 3, 0)) == 0, "the second may only have been lucky"
    assert best_of((1, 9, 0, 0), (5, 0, 0, 1)) == 0, "the second has dodged its costs by failing"


def limited(policy=(), **env):
    return small_config(dict(factory=Metered) | env, dict(constraints=dict(cost=1)) | dict(policy), env_steps=256)


def test_a_batch_is_charged_its_rows_multiplier_also_when_a_new_learner_redoes_it(tmp_path):
    config = limited(spy_policy(tmp_path / "spy"), kwargs=dict(fault="raise"), failure_reward=1)
    with Turns(config, tmp_path / "run") as turns:
        turns.run(until=lambda: turns.ledger.version == 3)
        turns.replace("learner")
        turns.run()
    rows = metrics(tmp_path / "run", "learn")
    assert rows[0]["multiplier/cost"] == 0 < rows[2]["multiplier/cost"] < rows[3]["multiplier/cost"]
    for row, batch in zip(rows, seen_batches(tmp_path / "spy"), strict=True):
        cost, multiplier = np.where(batch.terminated, 2, batch.action), row["multiplier/cost"]
        assert batch.reward == pytest.approx((1 - multiplier * cost) / (1 + multiplier), rel=1e-6)
        assert not any(name.startswith("_") for name in row) and 0 < row["cost/cost"] < 10


def test_a_replay_charges_old_steps_at_the_current_price(tmp_path):
    with Turns(limited(DQN), tmp_path / "run") as turns:
        turns.run()
        mode, multiplier = turns.learn_mode(), metrics(tmp_path / "run", "learn")[-1]["multiplier/cost"]
        (windows,) = mode.replay.survey().windows
    cost = windows.ring.columns["action"][windows.places[:-1]]
    assert multiplier > 0 and set(windows.ring.columns["reward"][windows.places[:-1]][windows.is_step]) == {1}
    assert windows.reward[windows.is_step] == pytest.approx(
        ((1 - multiplier * cost) / (1 + multiplier))[windows.is_step]
    )


@pytest.mark.parametrize(("limit", "reason"), [(50, "eval_return"), (-1, "env_steps")])
def test_a_target_waits_for_a_policy_within_the_limits_and_the_last_lines_say_if_none_is(limit, reason, capsys):
    config = limited(dict(constraints=dict(cost=limit), eval=dict(episodes=2, every_steps=64)))
    result = train(config | dict(stop=dict(eval_return=10, env_steps=320)), serial=True)
    assert (result.stop_reason, result.meets_constraints) == (reason, limit > 0)
    assert ("No policy met policy.constraints" in capsys.readouterr().out) == (limit < 0)


class Sparse(Metered):
    """Gives its cost only from its `first` step on, and then at every `every`th step."""

    def __init__(self, first=0, every=1):
        super().__init__()
        self.first, self.every, self.age = first, every, 0

    def step(self, action):
        self.age += 1
        *outcome, _ = super().step(action)
        return *outcome, {"cost": 1} if self.age >= self.first and self.age % self.every == 0 else {}


def test_an_evaluation_without_the_key_is_free_only_if_training_leaves_the_key_out_too():
    policy, env = dict(eval=dict(episodes=2, every_steps=128)), dict(factory=Sparse, eval_kwargs=dict(first=10**9))
    with pytest.raises(MusterError, match=r"every training step has 'cost'.*no step of an evaluation"):
        train(limited(policy, **env), serial=True)
    result = train(limited(policy, **env, kwargs=dict(first=70, every=2)), dir="late", serial=True)
    assert result.meets_constraints and ["its cost counts as 0" in text for text in result.warnings] == [True]
    assert metrics(Path("late"), "learn")[-1]["cost/cost"] == 5


def test_a_key_that_only_evaluations_give_ends_a_long_run_early():
    policy = dict(collect=dict(steps=512), eval=dict(episodes=1, every_steps=512))
    config = limited(policy, factory=Sparse, kwargs=dict(first=10**9), eval_kwargs=dict(first=0))
    with pytest.raises(MusterError, match="none of 1,024 training steps had a number for 'cost'"):
        train(config | dict(stop=dict(env_steps=5000)), serial=True)


def test_steps_that_are_lost_and_never_learned_from_do_not_raise_the_price():
    ledger, plan = Ledger(run="a"), plan_for(c=10)
    tallies = {
        REWARD_SIZE: (1000, 1000),
        "info/c": (80, 1000),
        "episode_length": (500, 5),
        "episode_end/failed": (9, 14),
    }
    batch = OpenBatch(number=1, env_steps=0, size=1000, version=0, fragments={"f": 1000}, tallies=tallies)
    constraints.steer(ledger, plan, batch)
    assert constraints.prices(ledger)["c"].multiplier == 0


def test_a_key_that_the_env_or_the_stored_steps_lack_is_an_error():
    with pytest.raises(MusterError, match=r"policy.constraints: .*'cots'.*The keys there were: cost"):
        train(limited(dict(constraints=dict(cots=1))), serial=True)
    train(limited(dict(constraints={})), dir="free", serial=True)
    for key in ("experience", "demonstrations"):
        with pytest.raises(MusterError, match=rf"policy.{key}, free: its steps have no info\['cost'\]"):
            train(limited(DQN | {key: "free"}), serial=True)


@pytest.mark.parametrize(
    "policy", [dict(type="es"), dict(type="iql", experience="a"), dict(type="bc", demonstrations="a")]
)
def test_a_policy_that_learns_from_no_new_steps_is_refused(policy):
    with pytest.raises(MusterError, match=r"policy.constraints cannot go with .*'es', 'bc' and 'iql'"):
        Experiment.parse(dict(env=dict(factory=Metered), policy=policy | dict(constraints=dict(cost=1))))


@pytest.mark.parametrize(
    ("stretches", "warns"),
    [
        ([(-55, 100), (-40, 80), (-16, 20)], True),
        ([(-55, 100), (-16, 100)], False),
        ([(-55, 100), (-60, 20)], False),
        ([(5, 100), (16, 20)], False),
    ],
)
def test_a_return_that_rises_as_episodes_of_negative_rewards_shrink_gets_a_warning(stretches, warns):
    ledger, said = Ledger(run="a"), None
    for mean_return, length in stretches:
        tallies = {"episode_return": (20 * mean_return, 20), "episode_length": (20 * length, 20)}
        said = shortening.watch(ledger, OpenBatch(number=1, env_steps=0, size=1, version=0, tallies=tallies))
    assert bool(said) == warns and (not warns or "from -55 to -16" in said)
