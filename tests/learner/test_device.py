"""Learning and acting on another device than the CPU.

torch's `meta` device stands in for a GPU. It has shapes and no values, so it shows where each tensor lies and when
the host would wait for one, and nothing about the numbers.
"""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from muster.core.data.spaces import Spaces
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.device import choose_device
from muster.policy.runtime.driver import Driver
from tests.support.lessons import BOX, CHOICES, MASKED, VECTOR, noise_lessons

NORMALIZED = dict(preprocess=[dict(type="normalize")])
LSTM = dict(recurrent=dict(size=8))
WARM = dict(collect=dict(warmup_steps=0))

CASES = {
    "ppo": (dict(type="ppo") | NORMALIZED, VECTOR, BOX),
    "ppo-lstm": (dict(type="ppo", model=LSTM), MASKED, CHOICES),
    "impala": (dict(type="impala") | NORMALIZED, MASKED, CHOICES),
    "dqn": (dict(type="dqn") | WARM | NORMALIZED, MASKED, CHOICES),
    "r2d2": (dict(type="dqn", model=LSTM) | WARM, MASKED, CHOICES),
    "sac": (dict(type="sac") | WARM, VECTOR, BOX),
    "efficient_sac": (dict(type="efficient_sac") | WARM, VECTOR, BOX),
    "efficient_dqn": (dict(type="efficient_dqn") | WARM, MASKED, CHOICES),
    "td3": (dict(type="td3") | WARM, VECTOR, BOX),
}


class Watch(TorchFunctionMode):
    """Counts the values that the host reads back, answering each with ones, and refuses a mix of devices."""

    READS = (Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.__bool__, Tensor.__float__, Tensor.__int__)
    reads = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in self.READS and args[0].is_meta:
            self.reads += 1
            return function(torch.ones(args[0].shape, dtype=args[0].dtype))
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor) and leaf.ndim}
        assert len(devices) < 2, f"{function} was given tensors on {devices}"
        return function(*args, **(kwargs or {}))


@pytest.fixture
def kept_parameters():
    """A move to a GPU keeps each parameter's identity. One to `meta` does so only with this."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


def updates_and_reads(case, amount, **learn):
    policy, observation, action = CASES[case]
    learn |= {"ppo": dict(epochs=amount), "impala": {}}.get(policy["type"], dict(updates_per_step=amount / 64))
    trainer, lesson, fragments = next(noise_lessons(policy | dict(learn=learn), observation, action, "meta"))
    with Watch() as watch:
        updates, _ = trainer.learn(lesson, fragments)
        trainer.snapshot()
    return updates, watch.reads


@pytest.mark.parametrize("case", CASES)
def test_all_is_learned_on_the_device_and_more_updates_read_no_more_back(case, kept_parameters):
    (few, few_reads), (many, many_reads) = updates_and_reads(case, 2), updates_and_reads(case, 4)

    assert (few, many) == ((1, 1) if case == "impala" else (2, 4))
    assert few_reads == many_reads


def test_a_prioritized_replay_reads_once_for_each_update(kept_parameters):
    (_, few_reads), (_, many_reads) = (updates_and_reads("dqn", n, replay=dict(prioritized=True)) for n in (2, 4))
    assert many_reads == few_reads + 2


ACTING = CASES | {
    "es": (dict(type="es") | NORMALIZED, VECTOR, BOX),
    "pixels": (
        dict(type="ppo", preprocess=[dict(type="stack", size=2)]),
        spaces.Box(0, 255, (16, 16), np.uint8),
        CHOICES,
    ),
    "mixed": (dict(type="ppo"), spaces.Discrete(4), spaces.Tuple([BOX, CHOICES, spaces.MultiBinary(2)])),
}


@pytest.mark.parametrize("mode", ["collect", "eval"])
@pytest.mark.parametrize("case", ACTING)
def test_a_collector_acts_on_its_device_and_reads_back_only_its_results(case, mode, kept_parameters):
    section, observation, action = ACTING[case]
    policy = replace(ConfiguredPolicy.parse(section), acting_device=torch.device("meta"))
    actor, command = Driver(policy, mode, Spaces.of(observation, action, {}), 3), policy.command(Counters(0, 0))
    with Watch() as watch:
        actor.try_once(command)
        before, acted = watch.reads, actor.act(np.arange(3), command)

    assert all(member.is_meta for member in actor.mode.state.members().values() if isinstance(member, Tensor))
    assert watch.reads - before == 1 + len(acted.record) + bool(actor.mode.memory_size)


@pytest.mark.parametrize(("role", "work"), [("learner", "learning"), ("collector", "acting")])
def test_auto_says_that_it_took_the_cpu_and_why(role, work, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    policy = dict(type="ppo", eval=dict(every_steps=None))
    config = dict(env=dict(id="CartPole-v1"), policy=policy, stop=dict(env_steps=16))
    train(config | dict(system={f"{role}_device": "auto"}), serial=True)
    assert f"'auto': {work} on the CPU, since torch" in "".join(capsys.readouterr())


class LikeMps(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("dtype") is torch.float64:
            raise TypeError("no float64")
        return function(*args, **(kwargs or {}))


def test_a_device_without_float64_is_refused():
    with LikeMps(), pytest.raises(ConfigError, match=r"system\.learner_device: .*it has no float64"):
        choose_device("meta", "learner", None)
