"""Plays one whole episode per seed."""

from collections import deque
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.envs import generators
from muster.collector.envs.checks import Arrivals
from muster.collector.info_metrics import InfoMeans
from muster.core.data.archive import Array, Arrays
from muster.core.protocol.messages import Command, Tallies
from muster.core.system.seeding import derive_seed
from muster.policy.inspection.seeded import seed_torch, seeded
from muster.worker.service import GaveUp, WorkerSignals

Act = Callable[[Array, Array, Array], list[object]]
"""From envs, the episodes that they are playing and the steps taken in those, to their actions."""


class Acting(Protocol):
    def observe(self, envs: Array, answer: Arrays, /, *, first: bool) -> object: ...
    def act(self, envs: Array, command: Command) -> Any: ...


class Referee(Protocol):
    """Of games against opponents."""

    def begin(self, env: int, episode: int) -> None: ...

    def judge(self, steps: Arrivals, episodes: Array) -> Arrivals:
        """The steps as they count for the policy's side."""


class Episodes(NamedTuple):
    """By seed."""

    returns: list[float]
    lengths: list[int]
    cut: int
    """How many had not ended by `max_steps`."""
    tallies: Tallies


def seeded_actions(
    actor: Acting, command: Command, seeds: Sequence[int], envs: Array, episodes: Array, steps: Array
) -> list[object]:
    """One env at a time, so that an episode's draws follow from its seed, whatever else is being played."""
    actions: list[object] = []
    for env, episode, step in zip(envs.tolist(), episodes.tolist(), steps.tolist(), strict=True):
        with seeded(derive_seed(seeds[episode], "action", step)):
            actions += actor.act(np.array([env]), command).env_action
    return actions


def play(
    actor: Acting,
    envs: EnvSet,
    seeds: Sequence[int],
    signals: WorkerSignals,
    max_steps: float | None,
    act: Act | None = None,
    referee: Referee | None = None,
) -> Episodes:
    """The same episode for each seed, whatever the number of envs and their speed.

    Episodes are cut at `max_steps`, or else at `envs.longest_episode`. `act` stands in for the actor's plain actions.
    """
    while True:
        seed_torch(seeds[0])
        limit = envs.longest_episode if max_steps is None else max_steps
        if (episodes := _play(actor, envs, seeds, signals, limit, act, referee)) is not None:
            return episodes


def _play(
    actor: Acting,
    envs: EnvSet,
    seeds: Sequence[int],
    signals: WorkerSignals,
    max_steps: float,
    act: Act | None,
    referee: Referee | None,
) -> Episodes | None:
    """None if the envs turn out to share a global generator. They then have one each, and must start again."""
    returns, lengths, cut = np.zeros(len(seeds)), np.zeros(len(seeds), np.int64), 0
    info = InfoMeans(envs.info_keys, envs.spaces.groups, len(seeds), is_evaluation=envs.mode == "eval")
    waiting = deque(range(len(seeds)))
    episode = np.full(len(envs), -1)  # the one that each env is playing
    before = generators.get_states(generators.imported())
    signals.activity = lambda: f"episodes to go: {len(waiting) + (episode >= 0).sum()}, {envs.describe_wait()}"

    for turn in count(1):
        is_done = not waiting and episode.max() < 0
        is_check_due = is_done or (turn >= 16 and turn.bit_count() == 1)  # ever more seldom, as it is not free
        if is_check_due and envs.separate(generators.drawn_from(before)):
            return None
        if is_done:
            break
        if signals.wrap_up:
            raise GaveUp("stopped playing episodes")
        for env in envs.idle[: len(waiting)] if waiting else ():
            episode[env] = number = waiting.popleft()
            returns[number] = lengths[number] = 0
            info.clear(number)
            envs.reset(env, seeds[number])
            if referee is not None:
                referee.begin(env, number)
        signals.stopwatch.lap("acting")
        news = envs.receive()
        signals.stopwatch.lap("env")

        for env in news.lost:
            if episode[env] >= 0:
                waiting.appendleft(episode[env])
                episode[env] = -1
        ready = np.zeros(0, np.int64)
        if (steps := news.steps) is not None:
            actor.observe(steps.envs, steps.observation, first=False)
            if (numbers := episode[steps.envs]).min() < 0:
                steps, numbers = steps.take(numbers >= 0), numbers[numbers >= 0]
            if referee is not None:
                steps = referee.judge(steps, numbers)
            returns[numbers] += steps.reward
            lengths[numbers] += 1
            info.add(numbers, steps.numbers)
            is_over, is_at_limit = steps.terminated | steps.truncated, lengths[numbers] >= max_steps
            cut += int(np.count_nonzero(is_at_limit & ~is_over))
            episode[steps.envs[is_over | is_at_limit]] = -1
            ready = steps.envs
        if (resets := news.resets) is not None:
            actor.observe(resets.envs, resets.observation, first=True)
            ready = np.concatenate([ready, resets.envs])
        if len(acting := ready[episode[ready] >= 0]):
            own = episode[acting]
            envs.step(acting, act(acting, own, lengths[own]) if act else actor.act(acting, {}).env_action)
    return Episodes(returns.tolist(), lengths.tolist(), cut, info.tallies())
