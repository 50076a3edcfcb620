"""Declared code is taped, other code runs as it is written, and a false declaration is named."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from muster.core.data.spaces import Spaces
from muster.policy import DQN, PPO, ConfigError, tape, tapeable, untaped
from muster.policy.runtime.advice import advice_on_updates
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.lessons import CHOICES, VECTOR, assert_same_state, train_on_noise


def subclass(*bases, **members):
    return type("Variant", bases, members)


def is_taped(policy, mode="learn", **settings):
    configured = ConfiguredPolicy.parse(dict(type=policy, **settings))
    return tape.can_tape(configured.build(mode, Spaces.of(VECTOR, CHOICES, {}))[0])


def test_a_declaration_covers_a_class_and_its_bases_and_no_code_that_is_added():
    class Mixin:
        def helper(self): ...

    declared = tapeable(subclass(Mixin, PPO.learn, columns=lambda self, batch: {}))
    for learn in (PPO.learn, subclass(PPO.learn, warmup_left=3), declared, subclass(declared)):
        assert is_taped(replace(PPO, learn=learn))
    for learn in (subclass(PPO.learn, Mixin), subclass(declared, columns=lambda self, batch: {})):
        assert not is_taped(replace(PPO, learn=learn))
        assert is_taped(replace(PPO, learn=learn), "collect")
        assert "@tapeable" in advice_on_updates(ConfiguredPolicy.parse(dict(type=replace(PPO, learn=learn))))
    assert is_taped(replace(DQN, learn=subclass(DQN.learn))) and not is_taped(DQN, tape=False)


def test_the_code_behind_modules_and_optimizers_declares_for_itself():
    def state(settings, spaces):
        return PPO.state(settings, spaces)

    class Learn(type(PPO.settings(type="ppo").learn)):
        def optimizer(self, *groups):
            return super().optimizer(*groups)

    class Settings(PPO.settings):
        learn: Learn = Learn()

    encoder = subclass(torch.nn.Module, forward=lambda self, x: x)
    assert not is_taped(replace(PPO, state=state)) and is_taped(replace(PPO, state=tapeable(state)))
    assert not is_taped(PPO, model=dict(encoder=encoder)) and is_taped(PPO, model=dict(encoder=tapeable(encoder)))
    assert not is_taped(replace(PPO, settings=Settings))


def counts(self, loss):
    self.calls += 1
    return loss * min(self.calls, 3)


def counts_untaped(self, loss):
    untaped(lambda: setattr(self, "calls", self.calls + 1))()
    return loss


def trained(change, declare, **settings):
    def loss(self, *arguments):
        loss, metrics = PPO.learn.loss(self, *arguments)
        return change(self, loss), metrics

    learn = declare(subclass(PPO.learn, loss=loss, calls=0))
    policy = dict(type=replace(PPO, learn=learn), model=dict(hidden=[4]), learn=dict(epochs=1, batch_size=32))
    return train_on_noise(policy | settings, VECTOR, CHOICES)[0]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (counts, "changes self.calls"),
        (lambda self, loss: loss * np.random.rand(), "random state"),
        (lambda self, loss: loss * (1 + self.optimizer.steps), r"recorded with mul.Tensor\(result \d+, 1\)"),
        (lambda self, loss: loss if loss > 1 else -loss, "reads a tensor's values"),
    ],
)
def test_code_that_breaks_the_rule_runs_as_written_unless_it_is_declared_and_then_is_named(change, reason):
    assert_same_state(trained(change, lambda kind: kind), trained(change, tapeable, tape=False))
    with tape.taping("always"), pytest.raises(ConfigError, match=f"declaration of Variant .* is false: .*{reason}"):
        trained(change, tapeable)


@pytest.mark.parametrize("change", [counts_untaped, lambda self, loss: loss * torch.rand(())])
def test_a_true_declaration_learns_as_plain_torch_does(change):
    with tape.taping("always"):
        assert_same_state(trained(change, tapeable), trained(change, tapeable, tape=False))


def test_an_untaped_function_may_not_keep_a_tensor_of_the_recording():
    def logs(self, loss):
        untaped(lambda: float(loss.detach()))()
        return loss

    with tape.taping("always"), pytest.raises(ConfigError, match="not from a closure"):
        trained(logs, tapeable)
