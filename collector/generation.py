"""Plays a collector's share of a batch that is made of episodes, and sends back their outcomes alone."""

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.episodes import play
from muster.core.data.archive import Array, Arrays
from muster.core.data.file_names import file_name
from muster.core.data.fragment import concatenate
from muster.core.data.outcomes import Outcomes, Statistics
from muster.core.protocol.messages import Collected, EpisodesTask
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.actor import Actor
from muster.worker.exchange import Exchange
from muster.worker.service import GaveUp, WorkerSignals

_FOLD_EVERY = 1000
"""Observations are held for this many calls to the policy at most, and then folded into statistics."""


def play_generation(
    task: EpisodesTask, actor: Actor, envs: EnvSet, exchange: Exchange, signals: WorkerSignals
) -> Collected:
    normalizer = actor.mode.state.observation_normalizer
    labels = np.stack([task.numbers, task.seeds], axis=1)
    seen: list[Arrays] = []
    statistics: list[Statistics] = []

    def fold() -> None:
        if seen:
            statistics.append(normalizer.statistics_of(concatenate(seen)))
        seen.clear()

    def act(acting: Array, episodes: Array, _: Array) -> list[object]:
        if signals.stopping:
            raise GaveUp("stopped collecting episodes")
        assert actor.episode is not None
        actor.episode[acting] = labels[episodes]
        acted = actor.act(acting, task.command)
        if normalizer is not None:
            seen.append(acted.observation)
        if len(seen) >= _FOLD_EVERY:
            fold()
        return acted.env_action

    envs.set_controls(task.controls)
    env_seeds = [derive_seed(seed, "env") for seed in task.seeds]  # the policy draws its noise from the task's
    limit = task.command.get("max_episode_steps")
    returns, lengths, cut, tallies = play(actor, envs, env_seeds, signals, limit, act)
    if cut and limit is None:
        signals.warn(
            f"Training episodes that have not ended after {envs.longest_episode:,} steps are cut, and episode_cut in "
            "the metrics is their share. env.max_episode_steps sets a limit, as does policy.collect.max_episode_steps.",
            topic="cut episodes",
        )
    totals = {"episode_return": sum(returns), "episode_length": sum(lengths), "episode_cut": cut}
    fold()
    outcomes = Outcomes(labels[:, 0], labels[:, 1], np.array(returns), statistics)
    name = exchange.write(file_name("fragments", task.id, 0), outcomes.to_bytes())
    signals.stopwatch.lap("transfer")
    return Collected(
        task=task.id,
        fragment=name,
        steps=sum(lengths),
        episodes=len(returns),
        tallies={name: (total, len(returns)) for name, total in totals.items()} | tallies,
        seconds=signals.stopwatch.drain(),
    )
