"""A learner that resumes from a checkpoint goes on as one that never stopped, or its state is refused by name."""

import dataclasses
import enum
import itertools
import logging
import random
from collections import Counter, defaultdict, deque, namedtuple
from fractions import Fraction

import numpy as np
import pytest
import torch
from torch import nn

from muster.core.data.archive import Format
from muster.core.system.errors import ConfigError
from muster.learner.checkpoints import FORMAT
from muster.policy import LearnMode, Optimizer
from muster.policy.algorithms import ppo
from tests.support.lessons import CHOICES, VECTOR, noise_lessons

Step = namedtuple("Step", ["reward", "action"])
Phase = enum.Enum("Phase", ["EARLY", "LATE"])


@dataclasses.dataclass(frozen=True)
class Note:
    values: list


class Average:
    def __init__(self):
        self.total, self.count = np.zeros(2), 0


class Hoarder(LearnMode):
    def __init__(self, settings, spaces, state):
        super().__init__(settings, spaces, state)
        actor, critic = state["network"].parameter_groups()
        self.scales = [nn.Parameter(torch.ones(()))]
        self.optimizers = {"actor": Optimizer(actor, self.scales), "critic": torch.optim.Adam(critic)}
        self.schedulers = (torch.optim.lr_scheduler.ExponentialLR(self.optimizers["critic"], 0.5),)
        self.twins = [nn.Linear(1, 1), nn.Linear(1, 1)]
        self.numbers = self.alias = []
        self.steps, self.by_pair, self.counts, self.seen = deque(maxlen=2), defaultdict(list), Counter(), set()
        self.generators = np.random.default_rng(), random.Random(), torch.Generator(), np.random.RandomState()
        self.average, self.phase, self.text, self.batches = Average(), Phase.EARLY, "", []
        self.log, self.square = logging.getLogger("hoarder"), lambda value: value**2

    def learn(self, batch, command):
        distribution, value, _ = self.state["network"](batch.inputs)
        self.optimizers["actor"].step(self.scales[0] * distribution.entropy().mean(), 0.1, 0.1)
        self.optimizers["critic"].zero_grad()
        self.square(value).mean().backward()
        self.optimizers["critic"].step()
        self.schedulers[0].step()
        self.twins.reverse()
        self.twins[0].bias.data += len(self.numbers)
        self.numbers += [random.random(), np.float32(2), float("inf")]
        self.steps.append(Step(batch.reward, batch.action.numpy()))
        self.by_pair[len(self.numbers), "key"].append(Note([Average(), batch.reward.shape, b"\0", np.zeros((0, 2))]))
        self.counts.update(batch.action.tolist())
        self.seen.add(len(self.numbers))
        self.average.total += 1
        self.phase, self.text = Phase.LATE, self.text + "x"
        self.batches.append(batch)
        drawn = [self.generators[at].random() for at in (0, 1, 3)], torch.rand(2, generator=self.generators[2])
        held = self.alias, self.steps, self.counts, sorted(self.seen), vars(self.average), self.phase, self.text
        notes = [(key, vars(note.values[0]), note.values[1:]) for key, (note,) in self.by_pair.items()]
        self.summary = repr((held, notes, drawn, self.twins[0].bias, self.scales, [b.reward for b in self.batches]))
        return {}


def lessons(learn):
    return noise_lessons(dict(type=dataclasses.replace(ppo.PPO, learn=learn)), VECTOR, CHOICES)


def test_containers_objects_and_generators_are_restored_and_nested_optimizers_are_counted():
    resumed, *_ = next(lessons(Hoarder))
    for trainer, lesson, fragments in lessons(Hoarder):
        if lesson.version == 3:
            resumed.load(FORMAT.load(FORMAT.dump(trainer.dump()), "it"))
        updates, metrics = trainer.learn(lesson, fragments)

    assert (updates, list(metrics)) == (1, ["actor_gradient_norm"])
    assert resumed.learn(lesson, fragments) == (updates, metrics)
    assert resumed.modes[""].summary == trainer.modes[""].summary
    torch.testing.assert_close(resumed.snapshot().state, trainer.snapshot().state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: {"late": nn.Linear(1, 1)}, r"self\.kept\['late'\] is a Linear that was made after __init__"),
        (itertools.count, r"self\.kept is a count"),
        (lambda: [Fraction(1, 2)], r"self\.kept\[0\] is a Fraction"),
        (lambda: np.array([None]), r"self\.kept .* the dtype object"),
        (lambda: lambda: 1, r"self\.kept is a function"),
    ],
)
def test_what_a_checkpoint_cannot_restore_is_refused_by_name_at_once(make, message):
    class Keeps(LearnMode):
        def learn(self, batch, command):
            self.kept = make()
            return {}

    with pytest.raises(ConfigError, match=message):
        for trainer, lesson, fragments in itertools.islice(lessons(Keeps), 2):
            trainer.learn(lesson, fragments)


class Flat(LearnMode):
    def __init__(self, settings, spaces, state):
        super().__init__(settings, spaces, state)
        self.weight, self.layer = nn.Parameter(torch.zeros(2)), nn.Linear(1, 1, bias=False)

    def learn(self, batch, command):
        return {}


def test_a_checkpoint_of_format_1_is_restored():
    trainer, *_ = next(lessons(Flat))
    weight, ones = trainer.modes[""].weight, np.ones(2, np.float32)
    private = dict(weight=ones, later=ones, table=ones, count=3, mean=np.float32(4), layer={"weight": ones[None, :1]})
    kinds = dict(weight="tensor", later="tensor", table="plain", count="plain", mean="scalar", layer="stateful")
    old = dict(version=2, env_steps=9, shared=trainer.snapshot().state, private=private, kinds=kinds)

    trainer.load(FORMAT.load(Format("checkpoint", 1).dump(old), "it"))

    mode = trainer.modes[""]
    assert mode.weight is weight and weight.tolist() == mode.later.tolist() == mode.table.tolist() == [1, 1]
    assert (type(mode.later), type(mode.table), type(mode.mean)) == (torch.Tensor, np.ndarray, np.float32)
    assert (mode.count, mode.mean, mode.layer.weight.item()) == (3, 4, 1)
