from types import SimpleNamespace

import pytest

from muster.coordinator.status.bottleneck import find_bottleneck
from muster.core.config.settings import Settings
from muster.core.protocol.pacing import Pacing

OVERLAPPED, IN_TURNS = Pacing(steps=64, max_lag=1), Pacing(steps=64)


def plan(pacing, manager=None, policy=(("max_lag", 0),)):
    return SimpleNamespace(
        pacing=pacing,
        is_serial=False,
        advice_on_updates="Compile.",
        settings=Settings(env=dict(id="Any-v0", manager=manager), policy=dict(policy)),
    )


@pytest.mark.parametrize(
    ("collector", "learner", "pacing", "words"),
    [
        (dict(env=8, acting=1, waiting=1), dict(learning=3, waiting=7), OVERLAPPED, "in the env. Add collectors"),
        (dict(env=1, acting=8), dict(learning=3, waiting=7), OVERLAPPED, "acting. Raise system.envs_per_collector"),
        ({"env": 2, "waiting": 8, "start-up": 99}, dict(learning=9, waiting=1), OVERLAPPED, "learner is the bottle"),
        (dict(env=2, waiting=8), dict(learning=2, checkpoint=8), OVERLAPPED, "checkpoint.every_seconds"),
        (dict(env=5, waiting=5), dict(learning=5, waiting=5), IN_TURNS, "policy.max_lag=1"),
        (dict(env=5, waiting=5), dict(learning=5, waiting=5), OVERLAPPED, "raise policy.collect.steps"),
        (dict(transfer=6, waiting=4), dict(learning=1, waiting=9), Pacing(episodes=2), "policy.collect.population"),
    ],
)
def test_the_role_that_waits_least_is_named_with_the_setting_that_helps(collector, learner, pacing, words):
    roles = dict(collector=collector, learner=learner, evaluator=dict(env=100))
    seconds = {f"{role}/{phase}": time for role, phases in roles.items() for phase, time in phases.items()}
    assert words in find_bottleneck(seconds, plan(pacing))


def test_nothing_is_said_before_both_roles_have_worked():
    assert find_bottleneck({"collector/env": 1, "learner/waiting": 1}, plan(OVERLAPPED)) is None


def test_no_setting_is_advised_that_is_in_use_or_that_the_policy_lacks():
    in_env = {"collector/env": 9, "learner/learning": 1, "learner/waiting": 9}
    assert "envs_per_collector" in find_bottleneck(in_env, plan(OVERLAPPED, manager="process"))
    assert "Pacing(max_lag=1)" in find_bottleneck(in_env | {"collector/waiting": 9}, plan(IN_TURNS, policy=()))


def test_only_a_learner_that_is_slow_to_learn_gets_the_policys_advice():
    idle = {"collector/env": 1, "collector/waiting": 9}
    assert find_bottleneck(idle | {"learner/learning": 9}, plan(OVERLAPPED)).endswith("GPU. Compile.")
    assert "Compile" not in find_bottleneck(idle | {"learner/checkpoint": 9}, plan(OVERLAPPED))
