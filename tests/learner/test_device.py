"""Learning on another device than the CPU.

torch's `meta` device stands in for a GPU. It has shapes and no values, so it shows where each tensor lies and when
the host would wait for one, and nothing about the numbers.
"""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from muster.core.system.errors import ConfigError
from muster.entry import train
from muster.learner.device import choose_device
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


def test_auto_says_that_it_took_the_cpu_and_why(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    policy = dict(type="ppo", eval=dict(every_steps=None))
    config = dict(env=dict(id="CartPole-v1"), policy=policy, stop=dict(env_steps=16))
    train(config | dict(system=dict(learner_device="auto")), serial=True)
    assert "'auto': learning on the CPU, since torch" in "".join(capsys.readouterr())


class LikeMps(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if (kwargs or {}).get("dtype") is torch.float64:
            raise TypeError("no float64")
        return function(*args, **(kwargs or {}))


def test_a_device_without_float64_is_refused():
    with LikeMps(), pytest.raises(ConfigError, match=r"system\.learner_device: .*it has no float64"):
        choose_device("meta", None)
