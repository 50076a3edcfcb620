import copy
import dataclasses
import itertools

import pytest

from muster.core.system.errors import ConfigError, MusterError
from muster.entry import check_conformance, train
from muster.policy import tapeable
from muster.policy.algorithms import ppo
from muster.policy.runtime.configured import BUILT_IN

SMALL = dict(model=dict(hidden=[16]))
REPLAY = SMALL | dict(gamma=0.5, collect=dict(steps=64, warmup_steps=128))
CONTINUOUS = REPLAY | dict(learn=dict(batch_size=32, learning_rate=0.01, updates_per_step=0.25))

QUICK = {
    "ppo": (SMALL | dict(gamma=0.5, collect=dict(steps=128)), "discrete"),
    "impala": (SMALL | dict(gamma=0.5, collect=dict(steps=128)), "discrete"),
    "dqn": (REPLAY | dict(learn=dict(learning_rate=0.01, replay=dict(prioritized=True))), "discrete"),
    "sac": (CONTINUOUS, "box"),
    "td3": (CONTINUOUS, "box"),
    "efficient_sac": (CONTINUOUS | dict(model=dict(hidden=[16], critic_hidden=[16])), "box"),
    "efficient_dqn": (CONTINUOUS, "discrete"),
    "es": (dict(learn=dict(learning_rate=1)), "box"),
}


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"bc", "iql"}))
def test_every_built_in_policy_that_learns_from_rewards_conforms(name, monkeypatch):
    monkeypatch.setattr("muster.entry.tools.conformance._COMPARED_VERSIONS", 4)  # the fewest with a plain update
    settings, actions = QUICK[name]
    check_conformance(dict(type=name) | settings, actions)


class LearnsInPrivate(ppo.Learn):
    """The old bug: its network is a copy that no snapshot carries."""

    def __init__(self, settings, spaces, state):
        super().__init__(settings, spaces, copy.deepcopy(state))
        self.state = state


def test_a_policy_whose_learning_stays_on_the_learner_does_not():
    policy = QUICK["ppo"][0] | dict(type=dataclasses.replace(ppo.PPO, learn=LearnsInPrivate))
    with pytest.raises(MusterError, match="random play scores"):
        check_conformance(policy, "box", env_steps=1024)


class CountsInAClosure(ppo.Learn):
    def __init__(self, settings, spaces, state):
        super().__init__(settings, spaces, state)
        self.count = itertools.count().__next__

    def learn(self, batch, command):
        return super().learn(batch, command | {"learning_rate": 1e-2 / (1 + self.count())})


def test_nor_does_one_that_learns_something_else_after_a_resume():
    policy = QUICK["ppo"][0] | dict(type=dataclasses.replace(ppo.PPO, learn=CountsInAClosure))
    with pytest.raises(MusterError, match=r"resumed from a checkpoint got another network\..* never stopped"):
        check_conformance(policy)


@tapeable
class KeepsItsRate(ppo.Learn):
    def learn(self, batch, command):
        self.rate = command["learning_rate"]
        return super().learn(batch, command)

    def update(self, inputs, columns, command):
        return super().update(inputs, columns, command | {"learning_rate": self.rate})


def test_a_false_declaration_is_named_though_the_configs_rates_never_change():
    policy = QUICK["ppo"][0] | dict(type=dataclasses.replace(ppo.PPO, learn=KeepsItsRate))
    with pytest.raises(MusterError, match=r"@tapeable declaration of KeepsItsRate .* is false: it was recorded with"):
        check_conformance(policy)


@pytest.mark.parametrize(("name", "env"), [("dqn", "Pendulum-v1"), ("td3", "CartPole-v1")])
def test_a_policy_that_does_not_fit_the_actions_is_refused(name, env):
    with pytest.raises(ConfigError, match=rf"policy\.type: '{name}' needs .* but the env has .* Use 'ppo'"):
        train(dict(env=dict(id=env), policy=dict(type=name), stop=dict(env_steps=1)), serial=True)
