"""Envs without a run around them, and the smallest run around some envs."""

from contextlib import closing
from pathlib import Path

import numpy as np

from muster.collector.env_set import EnvSet
from muster.core.config.section import validate
from muster.core.config.settings import EnvSettings
from muster.worker.env_factory import EnvFactory
from muster.worker.service import WorkerSignals


def factory_for(**env):
    return EnvFactory.of(validate(EnvSettings, env, "env"), source=None)


def open_envs(count=1, mode="collect", signals=None, **env):
    return closing(
        EnvSet(factory_for(**env), range(count), mode, seed=0, workspace=Path.cwd(), signals=signals or WorkerSignals())
    )


def answer(envs):
    """The next news that holds anything."""
    while not any(news := envs.receive()):
        pass
    return news


def first_episode(envs, action=0):
    """Each step of a single env's first episode."""
    answer(envs)
    steps = []
    while not steps or not (steps[-1].terminated | steps[-1].truncated)[0]:
        envs.step(np.array([0]), [action])
        steps.append(answer(envs).steps)
    return steps


def small_config(env, policy=None, envs=2, env_steps=128):
    quick = dict(type="ppo", collect=dict(steps=64), learn=dict(epochs=1), eval=dict(every_steps=None))
    return dict(
        env=env,
        policy=quick | (policy or {}),
        stop=dict(env_steps=env_steps) if env_steps else {},
        system=dict(collectors=1, envs_per_collector=envs),
    )
