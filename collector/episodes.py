"""Plays one whole episode for each seed: for evaluations, matches, recordings and evolution strategies."""

import math
from collections import Counter, deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from muster.collector.actor import Actor
from muster.collector.envs import generators
from muster.collector.rows import News, Rows
from muster.collector.tally import Columns, EpisodeTally
from muster.core.config.settings import EnvSettings
from muster.core.data.archive import Array
from muster.policy.inspection.seeded import seed_torch
from muster.worker.env_factory import longest_episode
from muster.worker.service import GaveUp, WorkerSignals

T = TypeVar("T")
Turns = Generator[None, None, T]
"""Work that yields after each turn with its envs, so that other work can go on between, and returns its result."""
Act = Callable[[Array, Array, Array], Any]
"""A function of envs, their episodes' numbers and the steps taken in those, which returns the envs' actions."""

_TRIES = 2
"""How often an episode is played before its env's failures count it as failed."""


@dataclass
class Episodes:
    """The results of a list of episodes, with a row for each seed."""

    columns: Columns
    is_cut: Array
    is_failed: Array
    """Whether each was lost in every try. One that ended with `env.failure_reward` is a whole episode, and is not."""
    longest: int

    def count_failed_as_worst(self, name: str, worst: Callable[..., Any], known: Sequence[float] = ()) -> None:
        """Give each failed episode the `worst` (min or max) of a metric's values, so that no failure improves it.

        The values are those of all episodes, failed ones as far as they got, and any that are `known` from elsewhere.
        """
        sums, counts = self.columns[name]
        if values := [*(sums[counts > 0] / counts[counts > 0]), *known]:
            weight = max(1, counts.max())
            self.columns[name] = (
                np.where(self.is_failed, weight * worst(values), sums),
                np.where(self.is_failed, weight, counts),
            )


def finish(turns: Turns[T]) -> T:
    """Take all the turns, and return the result."""
    while True:
        try:
            next(turns)
        except StopIteration as stop:
            result: T = stop.value
            return result


class EpisodePlayer:
    """Plays episodes by their seeds. A seed gives the same episode whatever the number of envs and their speed."""

    def __init__(self, actor: Actor, rows: Rows, settings: EnvSettings, signals: WorkerSignals, act: Act) -> None:
        self._actor, self._rows, self._settings, self._signals, self._act = actor, rows, settings, signals, act

    def play(
        self, seeds: Sequence[int], max_steps: float | None, budget: int | None, *, is_evaluation: bool
    ) -> Turns[Episodes]:
        """Play an episode for each seed. Cut it at `max_steps`, or else at the length that counts as endless.

        All episodes together take no more steps than the `budget`, so each is also cut at its share of that.
        """
        self._seeds, self._cut_at = seeds, max_steps or longest_episode(self._rows.time_limit)
        self._spare_steps = math.inf
        """The steps of the budget that no episode can need, with which lost ones are played again."""
        if budget is not None:
            self._cut_at = min(math.ceil(self._cut_at), budget // len(seeds), self._rows.time_limit or math.inf)
            self._spare_steps = budget - len(seeds) * self._cut_at
            self._rows.separate(set(generators.imported()))  # to find out that they need it would cost steps
        self._failures = Counter[int]()
        self._tally = EpisodeTally(len(seeds), self._rows.spaces, self._settings, self._cut_at)
        try:
            while not (yield from self._play_all()):
                pass
        finally:
            self._rows.release(np.arange(len(self._rows)))
        tally = self._tally
        is_failed = np.array([self._failures[episode] == _TRIES for episode in range(len(seeds))])
        tally.has_failed |= is_failed
        everyone = np.arange(len(seeds))
        columns = tally.episode_columns(everyone, is_evaluation=is_evaluation)
        columns |= tally.info_columns(is_evaluation=is_evaluation)
        return Episodes(columns, tally.is_cut, is_failed, tally.longest(everyone))

    def _play_all(self) -> Turns[bool]:
        """Play all episodes. Return False if that must be redone, as the envs shared a global generator until now."""
        rows, signals = self._rows, self._signals
        self._waiting = deque(episode for episode in range(len(self._seeds)) if self._failures[episode] < _TRIES)
        self._playing = np.full(len(rows), -1)
        """The episode that each env is playing, or -1."""
        seed_torch(self._seeds[0])
        before = generators.get_states(generators.imported())
        turn = 0
        self._start_episodes()
        while self._to_go():
            if signals.wrap_up:
                raise GaveUp("stopped playing episodes")
            signals.activity = self._describe
            signals.stopwatch.lap("acting")
            news = rows.receive()
            signals.stopwatch.lap("env")
            self._take(news)
            self._start_episodes()
            turn += 1
            is_check_due = turn >= 16 and turn.bit_count() == 1  # only at powers of two, as the check is slow
            if is_check_due and rows.separate(generators.drawn_from(before)):
                return False
            yield
        return not rows.separate(generators.drawn_from(before))

    def _start_episodes(self) -> None:
        if self._playing.min() >= 0:
            return
        free = self._rows.idle[self._playing[self._rows.idle] < 0]
        starting = min(len(free), len(self._waiting))
        for env in free[:starting].tolist():
            self._playing[env] = episode = self._waiting.popleft()
            self._tally.begin(episode)
            self._actor.begin(env, episode)
            self._rows.reset(env, self._seeds[episode])
        self._rows.release(free[starting:])

    def _take(self, news: News) -> None:
        playing, ready = self._playing, np.zeros(0, np.int64)
        for env in news.lost:
            if (episode := int(playing[env])) >= 0:
                self._lose(episode)
                playing[env] = -1
        if (steps := news.steps) is not None:
            self._actor.observe(steps, first=False)
            if playing[steps.envs].min() < 0:  # steps of episodes that were given up
                steps = steps.take(playing[steps.envs] >= 0)
            steps = self._tally.add(playing[steps.envs], self._actor.own_side(steps))
            playing[steps.envs[steps.terminated | steps.truncated]] = -1
            ready = steps.envs
        if news.resets is not None:
            self._actor.observe(news.resets, first=True)
            ready = np.concatenate([ready, news.resets.envs])
        if len(envs := ready[playing[ready] >= 0]):
            self._rows.step(envs, self._act(envs, playing[envs], self._tally.lengths[playing[envs]]))

    def _lose(self, episode: int) -> None:
        """Queue a lost episode to be played again, unless it has had its tries or the budget has no steps for that."""
        wasted = self._tally.lengths[episode] + 1
        self._failures[episode] = self._failures[episode] + 1 if wasted <= self._spare_steps else _TRIES
        if self._failures[episode] < _TRIES:
            self._spare_steps -= wasted
            self._waiting.appendleft(episode)

    def _to_go(self) -> int:
        return len(self._waiting) + int(np.count_nonzero(self._playing >= 0))

    def _describe(self) -> str:
        return f"episodes to go: {self._to_go()}, {self._rows.describe_wait()}"
