"""Declared code is taped, other code runs as it is written, and a false declaration is named."""

import functools
import pickle
from dataclasses import replace
from unittest import mock

import cloudpickle
import numpy as np
import pytest
import torch

from muster.core.data.spaces import Spaces
from muster.core.system.pickle_for_child import pickle_for_child
from muster.entry import train
from muster.policy import DQN, PPO, ConfigError, tape, tapeable, untaped
from muster.policy.runtime.advice import advice_on_updates
from muster.policy.runtime.configured import ConfiguredPolicy
from tests.support.lessons import CHOICES, VECTOR, assert_same_state, noise_lessons, train_on_noise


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


@pytest.mark.parametrize("way", [{}, dict(compile=True)])
def test_an_untaped_function_may_keep_its_arguments(way, monkeypatch):
    monkeypatch.setattr("torch._inductor.standalone_compile", lambda graph, *_, **__: graph)

    def losses(**settings):
        kept = []
        trained(lambda self, loss: untaped(kept.append)(loss.detach()) or loss, tapeable, **settings)
        return kept

    torch.testing.assert_close(losses(**way), losses(tape=False), atol=1e-4, rtol=1e-4)


def test_a_rule_that_is_first_broken_late_in_a_run_is_found_soon(monkeypatch):
    monkeypatch.setattr(tape, "_AUDIT_EVERY_CALLS", 4)
    learn = tapeable(subclass(PPO.learn, weight=1))
    mode, _ = ConfiguredPolicy.parse(dict(type=replace(PPO, learn=learn))).build(
        "learn", Spaces.of(VECTOR, CHOICES, {})
    )
    weighted = tape.taped(mode, lambda x: mode.weight * x)
    with pytest.raises(ConfigError, match="is false"):
        for call in range(1, 21):
            mode.weight = 1 + (call > 16)
            weighted(torch.ones(1))


def test_a_declaration_in_a_script_reaches_the_workers():
    learn = tapeable(subclass(PPO.learn, note=untaped(lambda self: None), __module__="__main__"))
    state = tapeable(lambda settings, spaces: PPO.state(settings, spaces))
    pickled = pickle_for_child(replace(PPO, learn=learn, state=state))
    cloudpickle.cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.clear()  # or this process would get its own class back

    arrived = pickle.loads(pickled)

    assert arrived.learn is not learn and is_taped(arrived)


def test_a_declaration_covers_no_wrapper_no_tuple_of_functions_and_no_method_that_is_patched_in(monkeypatch):
    def wrapped(function):
        return functools.wraps(function)(lambda *arguments: function(*arguments))

    assert not is_taped(replace(PPO, state=wrapped(PPO.state)))
    assert not is_taped(replace(PPO, learn=subclass(PPO.learn, hooks=(counts,))))
    monkeypatch.setattr(PPO.learn, "loss", wrapped(PPO.learn.loss))
    assert not is_taped(PPO)


def test_a_learn_mode_that_is_built_by_a_function_gets_no_advice():
    policy = replace(PPO, learn=functools.partial(subclass(PPO.learn, columns=lambda self, batch: {})))
    assert advice_on_updates(ConfiguredPolicy.parse(dict(type=policy))) == ""


@pytest.mark.parametrize("layer", [torch.nn.LayerNorm(3, elementwise_affine=False), torch.nn.RReLU()], ids=str)
def test_a_declared_encoder_may_use_operations_with_unneeded_gradients_or_that_also_change_an_argument(layer):
    @tapeable
    class Encoder(torch.nn.Sequential):
        def __init__(self, space):
            super().__init__(torch.nn.Linear(3, 3), layer)

    policy = dict(type="ppo", model=dict(encoder=Encoder, hidden=[4]), learn=dict(epochs=1, batch_size=32))
    with tape.taping("always"):
        assert_same_state(*(train_on_noise(policy | dict(tape=each), VECTOR, CHOICES)[0] for each in (True, False)))


def test_a_serial_run_names_the_worker_that_a_warning_is_from_and_shows_each_warning(monkeypatch):
    monkeypatch.setattr(tape, "warn", tape.warn)
    monkeypatch.setattr(tape, "show_activity", tape.show_activity)
    monkeypatch.setattr(tape, "has_bfloat16", lambda device: False)
    monkeypatch.setattr("torch._inductor.standalone_compile", None)
    policy = dict(type="ppo", compile=True, precision="bfloat16", collect=dict(steps=16), learn=dict(epochs=1))
    policy |= dict(eval=dict(episodes=1, final_episodes=0))

    summary = train(dict(env=dict(id="CartPole-v1"), policy=policy, stop=dict(env_steps=16)), dir="run", serial=True)

    told = [warning for warning in summary["warnings"] if "has no effect" in warning]
    assert len(told) == 2 and all(warning.startswith("learner") for warning in told)


def test_a_step_of_one_of_torchs_optimizers_is_not_taped_and_so_is_counted():
    @tapeable
    class Descends(PPO.learn):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.optimizer = torch.optim.SGD(self.network.parameters(), lr=0.01)

        def update(self, *arguments):
            self.optimizer.zero_grad()
            self.loss(*arguments)[0].backward()
            self.optimizer.step()
            return {}

    policy = dict(type=replace(PPO, learn=Descends), model=dict(hidden=[4]), learn=dict(epochs=7))
    trainer, lesson, fragments = next(noise_lessons(policy, VECTOR, CHOICES))
    with mock.patch.object(tape, "warn") as warn:
        assert trainer.learn(lesson, fragments)[0] == 7
    assert "muster.policy.Optimizer" in warn.call_args.args[0]
