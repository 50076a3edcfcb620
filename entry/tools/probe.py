"""Times a config's env and plays a few episodes without a policy, for what `check`'s short run cannot show."""

import time
from contextlib import closing, suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.envs.checks import Arrivals
from muster.core.data.agents import ACTS, part_name
from muster.core.data.spaces import MASK, Space, Spaces
from muster.core.system.errors import MusterError
from muster.worker.env_factory import EnvFactory, longest_episode
from muster.worker.service import CallCounter, WorkerSignals

_SECONDS = 2.0
"""The longest that one episode is played."""
_LEANINGS = (None, 0.0, 1.0)
"""Where each episode's actions lie in their range: at random, lowest, highest. A greedy policy may repeat one."""


class Probed(NamedTuple):
    warnings: dict[str, str]
    """By topic. An empty one is withdrawn."""
    episode_steps: int | None
    """The env's time limit, or else the longest episode that ended."""


class Timing(NamedTuple):
    """The seconds of one step and of one reset. Both are 0 where they are not known."""

    step: float = 0
    reset: float = 0


def time_env(factory: EnvFactory, workspace: Path, calls: CallCounter) -> Timing:
    """Time two steps and a reset. The quicker step counts, as the first may compile. Errors are left to the run."""
    if factory.settings.is_vector:  # whose one row would say little
        return Timing()
    with suppress(MusterError), closing(_one_env(factory, workspace, WorkerSignals(calls))) as envs:
        arrival, steps = _answer(envs), list[float]()
        while len(steps) < 2 and not (arrival.terminated[0] or arrival.truncated[0]):
            began = time.monotonic()
            envs.step(arrival.envs, [_actions(envs.spaces, arrival, 0.5)])
            arrival = _answer(envs)
            steps.append(time.monotonic() - began)
            if not envs.step_count[0]:
                return Timing()
        began = time.monotonic()
        envs.reset(0)
        _answer(envs)
        return Timing(min(steps), time.monotonic() - began)
    return Timing()


def _one_env(factory: EnvFactory, workspace: Path, signals: WorkerSignals) -> EnvSet:
    """Start an env. It runs in a process of its own if it can, as it may print or crash."""
    if not factory.settings.is_vector:
        factory = replace(factory, settings=factory.settings.model_copy(update={"manager": "process"}))
    return EnvSet(factory, [0], "collect", seed=0, workspace=workspace, signals=signals)


def probe(factory: EnvFactory, workspace: Path, calls: CallCounter | None = None) -> Probed:
    """Play the episodes, unless the env's time limit is known and no key of its `info` is wanted."""
    signals, settings = WorkerSignals(calls), factory.settings
    limit = settings.max_episode_steps or (factory.spec.max_episode_steps if factory.spec else None)
    if limit and not settings.info_keys:
        return Probed({}, limit)
    with closing(_one_env(factory, workspace, signals)) as envs:
        if envs.time_limit is not None and not settings.info_keys:
            return Probed({}, envs.time_limit)
        _answer(envs)
        endings = [_episode(envs, seed, leaning) for seed, leaning in enumerate(_LEANINGS)]
    lengths = {ending and ending[0] for ending in endings}
    ends_by_itself = any(ending and ending[1] for ending in endings) or (len(lengths) == 1 and None not in lengths)
    warnings = {topic: text.partition("\n")[0] for topic, text in signals.drain()["warnings"].items()}
    if envs.time_limit is None and not ends_by_itself:
        warnings["time limit"] = (
            "The env declares no time limit, and showed none in three episodes. Where a policy can go on for ever, "
            f"evaluation cuts its episodes only after {longest_episode(None):,} steps. Set env.max_episode_steps, or "
            "policy.eval.max_episode_steps for evaluation alone."
        )
    return Probed(warnings, envs.time_limit or max(filter(None, lengths), default=None))


def _episode(envs: EnvSet, seed: int, leaning: float | None) -> tuple[int, bool] | None:
    """Play an episode. Returns its length and whether it was truncated, or None if it did not end."""
    envs.reset(0, seed)
    arrival, draws, deadline = _answer(envs), np.random.default_rng(seed), time.monotonic() + _SECONDS
    for length in count(1):
        envs.step(arrival.envs, [_actions(envs.spaces, arrival, draws.random() if leaning is None else leaning)])
        arrival = _answer(envs)
        if arrival.terminated[0] or arrival.truncated[0]:
            return length, bool(arrival.truncated[0])
        if not envs.step_count[0] or length >= longest_episode(envs.time_limit) or time.monotonic() > deadline:
            break  # with no step counted, it has failed and been restarted
    return None


def _answer(envs: EnvSet) -> Arrivals:
    while True:
        news = envs.receive()
        if arrival := news.steps or news.resets:
            return arrival


def _actions(spaces: Spaces, arrival: Arrivals, leaning: float) -> Any:
    answer = {name: part[0] for name, part in arrival.observation.items()}
    if not spaces.groups:
        return _action(spaces.action, answer.get(MASK), leaning)
    actions = {}
    for name, group in spaces.groups.items():
        masks = answer.get(part_name(name, MASK))
        for row in np.flatnonzero(arrival.agent_flags[0, spaces.group_spans[name]] & ACTS).tolist():
            actions[group.agents[row]] = _action(group.spaces.action, None if masks is None else masks[row], leaning)
    return actions


def _action(space: Space, mask: Any, leaning: float) -> Any:
    """Return a legal action: the lowest for a `leaning` of 0, and the highest for 1."""
    if space.parts:
        return space.nest([_action(part, None, leaning) for _, part in space.parts])
    low, high = space.bounds
    if mask is None:
        centre, radius = space.centre_and_radius
        action = np.clip(centre + radius * (2 * leaning - 1), low, high)
    else:
        legal = map(np.flatnonzero, np.split(mask, np.cumsum(space.choices)[:-1]))
        action = low + np.reshape([each[round(leaning * (len(each) - 1))] for each in legal], space.shape)
    action = np.asarray(action if np.dtype(space.dtype).kind == "f" else np.round(action), space.dtype)
    return action.item() if space.kind == "discrete" and not space.shape else action
