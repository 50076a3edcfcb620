"""Fits hindsight replay to a run: checks its observations, and takes the goal functions from its env."""

import tempfile
import weakref
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from muster.core.config.settings import EnvSettings
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.policy.observations.pipeline import Pipeline
from muster.policy.replay.hindsight import ACHIEVED, DESIRED
from muster.policy.replay.rounds import HINDSIGHT, HindsightSettings, ReplaySettings
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.worker.env_factory import EnvFactory, attribute_of
from muster.worker.slot import Slot, free_port


def hindsight_of(policy: ConfiguredPolicy) -> HindsightSettings | None:
    return policy.settings.learn.replay.hindsight if isinstance(policy.settings, ReplaySettings) else None


def with_goal_functions(policy: ConfiguredPolicy, env: EnvSettings, spaces: Spaces) -> ConfiguredPolicy:
    """The same policy, unless its hindsight needs the env's functions. That env is closed when the result goes."""
    settings = policy.settings
    if (hindsight := hindsight_of(policy)) is None or not isinstance(settings, ReplaySettings):
        return policy
    _check_goals(Pipeline(settings.preprocess, spaces), spaces)
    if hindsight.reward is not None:
        return policy
    if env.is_external:
        raise ConfigError(f"{HINDSIGHT}: an external env has no compute_reward here. Give hindsight=dict(reward=...).")
    with ExitStack() as stack:
        workdir = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="muster-goals-")), "env")
        built = EnvFactory.of(env, None).build(Slot(-1, free_port(()), 0, workdir, "collect"))
        stack.callback(getattr(built, "close", dict))
        if not callable(reward := attribute_of(built, "compute_reward")):
            raise ConfigError(
                f"{HINDSIGHT}: the env has no compute_reward. Add it, or give hindsight=dict(reward=...)."
            )
        found = {"reward": reward, "terminated": hindsight.terminated or _own_termination(built, spaces)}
        replay = settings.learn.replay.model_copy(update={"hindsight": hindsight.model_copy(update=found)})
        learn = settings.learn.model_copy(update={"replay": replay})
        policy = replace(policy, settings=settings.model_copy(update={"learn": learn}))
        weakref.finalize(policy, stack.pop_all().close)
    return policy


def _own_termination(env: Any, spaces: Spaces) -> Any:
    """Gymnasium's base class declares one, which an env may leave unwritten."""
    if callable(terminated := attribute_of(env, "compute_terminated")):
        goal = np.zeros(spaces.observation[ACHIEVED].shape, spaces.observation[ACHIEVED].dtype)
        with suppress(Exception):  # any other fault is told when the function is needed
            try:
                terminated(goal, goal, {})
            except NotImplementedError:
                return None
    return terminated


def _check_goals(pipeline: Pipeline, spaces: Spaces) -> None:
    parts = spaces.observation
    if not {ACHIEVED, DESIRED} <= parts.keys() or parts[ACHIEVED].shape != parts[DESIRED].shape:
        listing = ", ".join(f"{name}: {space}" for name, space in parts.items())
        raise ConfigError(
            f"{HINDSIGHT} needs an {ACHIEVED} and a {DESIRED} of one shape, but the env observes {listing}."
        )
    for name in (ACHIEVED, DESIRED):
        if name not in pipeline.spaces.observation or pipeline.treatment(name)[0]:
            raise ConfigError(
                f"{HINDSIGHT} needs the env's own {name}, which policy.preprocess changes or drops. "
                "Give that step keys=['observation']."
            )
    if pipeline.treatment(ACHIEVED) != pipeline.treatment(DESIRED):
        raise ConfigError(
            f"{HINDSIGHT}: policy.preprocess normalizes only one of the two goals. Name both, or neither."
        )
