"""Plays a collector's share of a batch that is made of episodes, and sends back their outcomes alone."""

from collections import defaultdict

import numpy as np

from muster.collector.actor import Actor
from muster.collector.episodes import EpisodePlayer, Turns
from muster.collector.rows import Rows
from muster.collector.tally import add_columns, finite_column
from muster.core.config.settings import EnvSettings
from muster.core.data.agents import GroupFragments
from muster.core.data.archive import Array, Arrays
from muster.core.data.file_names import file_name
from muster.core.data.fragment import concatenate
from muster.core.data.outcomes import Outcomes, Statistics
from muster.core.protocol.messages import Collected, EpisodesTask
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.snapshot import read_snapshot
from muster.worker.service import Assignment, GaveUp

_FOLD_EVERY = 1000
"""Observations are held for this many calls to the policy at most, and then folded into statistics."""


def play_generation(
    task: EpisodesTask, actor: Actor, rows: Rows, settings: EnvSettings, assignment: Assignment
) -> Turns[Collected]:
    """Play a task's episodes and report their outcomes, with each group's own return."""
    exchange, signals = assignment.exchange, assignment.signals
    actor.load(read_snapshot(exchange.read, task.snapshot))
    signals.stopwatch.lap("transfer")
    noise_seeds = {name: [derive_seed(seed, name) if name else seed for seed in task.seeds] for name in actor.drivers}
    labels = {name: np.stack([task.numbers, seeds], axis=1) for name, seeds in noise_seeds.items()}
    normalizers = {name: driver.mode.state.observation_normalizer for name, driver in actor.drivers.items()}
    seen: defaultdict[str, list[Arrays]] = defaultdict(list)
    statistics: defaultdict[str, list[Statistics]] = defaultdict(list)

    def fold(name: str) -> None:
        statistics[name].append(normalizers[name].statistics_of(concatenate(seen.pop(name))))

    def act(envs: Array, episodes: Array, _: Array) -> list[object]:
        if signals.stopping:
            raise GaveUp("stopped collecting episodes")
        for name, driver in actor.drivers.items():
            assert driver.episode is not None
            driver.episode.reshape(len(rows), -1, 2)[envs] = labels[name][episodes, None]
        actions = actor.act(envs, task.command)
        for name, (_, acted) in actions.groups.items():
            if normalizers[name] is not None:
                seen[name].append(acted.observation)
                if len(seen[name]) >= _FOLD_EVERY:
                    fold(name)
        return list(actions.for_envs)

    rows.set_controls(task.controls)
    env_seeds = [derive_seed(seed, "env") for seed in task.seeds]  # the task's own seeds are for the policy's noise
    limit = task.command.get("max_episode_steps")
    player = EpisodePlayer(actor, rows, settings, signals, act)
    max_steps = None if limit is None else max(1, limit)
    episodes = yield from player.play(env_seeds, max_steps, task.max_steps, is_evaluation=False)
    lengths = episodes.columns["episode_length"][0]
    if episodes.is_cut.any() and limit is None:
        signals.warn(
            f"Training episodes that have not ended after {lengths.max():,} steps are cut, and episode_cut in the "
            "metrics is their share. env.max_episode_steps sets a limit, as does policy.collect.max_episode_steps.",
            topic="cut episodes",
        )
    for name in list(seen):
        fold(name)
    outcomes = {}
    for name, own in labels.items():
        metric = f"episode_return/{name}" if name else "episode_return"
        episodes.count_failed_as_worst(metric, min)
        outcomes[name] = Outcomes(own[:, 0], own[:, 1], episodes.columns[metric][0], statistics[name])
    steps = int(lengths.sum())
    fragment = exchange.write(file_name("fragments", task.id, 0), GroupFragments(steps, outcomes).to_bytes())
    signals.stopwatch.lap("transfer")
    return Collected(
        task=task.id,
        fragment=fragment,
        steps=steps,
        episodes=len(lengths),
        longest_episode=episodes.longest,
        tallies=add_columns({}, episodes.columns | {"episode_cut": finite_column(episodes.is_cut)}),
        seconds=signals.stopwatch.drain(),
    )
