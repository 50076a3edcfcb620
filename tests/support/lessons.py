"""A real trainer fed seeded noise, for tests that compare two ways of making the same updates."""

import numpy as np
import torch
from gymnasium import spaces

from muster.core.data.agents import GroupFragments
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import UNNAMED, Spaces
from muster.core.protocol.messages import Lesson
from muster.core.protocol.pacing import Counters
from muster.learner.trainer import Trainer
from muster.policy.runtime.driver import Driver
from muster.policy.runtime.experiment import Experiment

VECTOR = spaces.Box(-5, 5, (3,))
MASKED = spaces.Dict(observation=VECTOR, action_mask=spaces.MultiBinary(3))
CHOICES = spaces.Discrete(3)
BOX = spaces.Box(-1, 1, (2,))

LENGTHS = np.array([1, 16, 7, 16, 11, 4, 9])
STEPS = int(LENGTHS.sum())


def noise_lessons(policy, observation_space, action_space, device="cpu"):
    """Four times: the same new trainer, its next lesson, and that lesson's fragments."""
    experiment = Experiment.parse(dict(env=dict(id="None-v0"), policy=policy))
    described, random = Spaces.of(observation_space, action_space, {}), np.random.default_rng(0)
    memory_size = Driver(experiment.policy, "collect", described, 1).mode.memory_size
    trainer, pieces = Trainer(experiment, described, torch.device(device)), len(LENGTHS)
    action_space.seed(0)
    for version in range(4):
        observation = {
            name: (3 * random.random((STEPS + pieces, *space.shape))).astype(space.dtype)
            for name, space in described.stored.items()
        }
        action = np.array([action_space.sample() for _ in range(STEPS)])
        if "action_mask" in observation:
            observation["action_mask"][:, 2], action = False, action % 2
        fragment = Fragment(
            observation=observation,
            action=action.astype(np.float32) if described.action.kind == "binary" else action,
            reward=3 * random.standard_normal(STEPS, np.float32),
            record={"log_prob": -1 - random.random(STEPS, np.float32)},
            length=LENGTHS,
            end=random.integers(3, size=pieces, dtype=np.int8),
            stream=np.arange(pieces) + version * pieces,
            first_step=np.zeros(pieces, np.int64),
            version=np.zeros(pieces, np.int64),
            memory=random.standard_normal((pieces, memory_size), np.float32),
        )
        command = experiment.policy.command(Counters(version * STEPS, version, STEPS))
        lesson = Lesson.model_construct(version=version, env_steps=version * STEPS, seed=version, command=command)
        yield trainer, lesson, [of_one_agent(fragment)]


def of_one_agent(fragment):
    return GroupFragments(fragment.steps, {UNNAMED: fragment})


def train_on_noise(policy, observation_space, action_space):
    """Returns the shared state at the end, and the last lesson's metrics."""
    for trainer, lesson, fragments in noise_lessons(policy, observation_space, action_space):
        before = {name: {key: a.copy() for key, a in part.items()} for name, part in trainer.snapshot().state.items()}
        _, metrics = trainer.learn(lesson, fragments)
    state = trainer.snapshot().state
    assert any(np.abs(state[name][key] - before[name][key]).max() > 1e-4 for name in state for key in state[name])
    return state, metrics


def assert_same_state(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=1e-5)
