"""Plays one whole episode per seed."""

import math
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from muster.collector.envs import Envs
from muster.core.archive import Array
from muster.core.service import Desk, GaveUp
from muster.policy.actor import Actor


def play(
    actor: Actor,
    envs: Envs,
    seeds: Sequence[int],
    desk: Desk,
    act: Callable[[Array, Array], list[object]] | None = None,
    max_steps: float = math.inf,
) -> tuple[list[float], list[int]]:
    """The raw return and the length for each seed, whatever the number of envs and their speed.

    `act(envs, their episodes)` stands in for the actor's plain actions.
    """
    returns, lengths = np.zeros(len(seeds)), np.zeros(len(seeds), np.int64)
    waiting = deque(range(len(seeds)))
    episode = np.full(len(envs), -1)  # the one that each env is playing
    desk.activity = lambda: f"episodes to go: {len(waiting) + (episode >= 0).sum()}, {envs.describe_wait()}"

    while waiting or episode.max() >= 0:
        if desk.wrap_up:
            raise GaveUp("stopped playing episodes")
        for env in envs.idle[: len(waiting)] if waiting else ():
            episode[env] = waiting.popleft()
            returns[episode[env]] = lengths[episode[env]] = 0
            envs.reset(env, seeds[episode[env]])
        desk.stopwatch.lap("acting")
        news = envs.receive()
        desk.stopwatch.lap("env")

        for env in news.lost:
            if episode[env] >= 0:
                waiting.appendleft(episode[env])
                episode[env] = -1
        ready = np.zeros(0, np.int64)
        if (steps := news.steps) is not None:
            actor.observe(steps.envs, steps.observation, first=False)
            is_playing = episode[steps.envs] >= 0
            returns[episode[steps.envs[is_playing]]] += steps.reward[is_playing]
            lengths[episode[steps.envs[is_playing]]] += 1
            is_cut = lengths[episode[steps.envs]] >= max_steps
            episode[steps.envs[steps.terminated | steps.truncated | is_cut]] = -1
            ready = steps.envs
        if (resets := news.resets) is not None:
            actor.observe(resets.envs, resets.observation, first=True)
            ready = np.concatenate([ready, resets.envs])
        if len(acting := ready[episode[ready] >= 0]):
            envs.step(acting, act(acting, episode[acting]) if act else actor.act(acting, {}).env_action)
    return returns.tolist(), lengths.tolist()
