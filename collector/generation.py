"""Plays a collector's share of a batch that is made of episodes, and sends back their outcomes alone."""

import math

import numpy as np

from muster.collector.envs import Envs
from muster.collector.episodes import play
from muster.core.archive import Array, Arrays
from muster.core.exchange import Exchange, file_name
from muster.core.fragment import concatenate
from muster.core.messages import Collected, EpisodesTask
from muster.core.outcomes import Outcomes, Statistics
from muster.core.service import Desk, GaveUp
from muster.policy.actor import Actor

_FOLD_EVERY = 1000
"""Observations are held for this many calls to the policy at most, and then folded into statistics."""


def play_share(task: EpisodesTask, actor: Actor, envs: Envs, exchange: Exchange, desk: Desk) -> Collected:
    normalizer = actor.mode.state.observation_normalizer
    labels = np.stack([task.numbers, task.seeds], axis=1)
    seen: list[Arrays] = []
    statistics: list[Statistics] = []

    def fold() -> None:
        if seen:
            statistics.append(normalizer.statistics_of(concatenate(seen)))
        seen.clear()

    def act(acting: Array, episodes: Array) -> list[object]:
        if desk.stopping:
            raise GaveUp("stopped collecting episodes")
        assert actor.episode is not None
        actor.episode[acting] = labels[episodes]
        acted = actor.act(acting, task.command)
        if normalizer is not None:
            seen.append(acted.observation)
        if len(seen) >= _FOLD_EVERY:
            fold()
        return acted.env_action

    returns, lengths = play(actor, envs, task.seeds, desk, act, task.command.get("max_episode_steps", math.inf))
    fold()
    outcomes = Outcomes(labels[:, 0], labels[:, 1], np.array(returns), statistics)
    name = exchange.write(file_name("fragments", task.id, 0), outcomes.to_bytes())
    desk.stopwatch.lap("transfer")
    return Collected(
        task=task.id,
        fragment=name,
        steps=sum(lengths),
        episodes=len(returns),
        tallies={"episode_return": (sum(returns), len(returns)), "episode_length": (sum(lengths), len(lengths))},
        seconds=desk.stopwatch.drain(),
    )
