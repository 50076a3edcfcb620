"""Hindsight replay (Andrychowicz et al. 2017): a step is learned from as if a later outcome had been its goal."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from muster.core.config.code import resolve
from muster.core.data.archive import Array
from muster.core.data.fragment import Fragment
from muster.core.system.errors import ConfigError
from muster.policy.replay.ring import NONE, Ring
from muster.policy.replay.rounds import HINDSIGHT, ReplaySettings

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"


class GoalFunction:
    """`compute_reward` or its like, for [steps, ...] of goals. Many envs' own take only one pair at a time."""

    def __init__(self, function: Any, key: str) -> None:
        self._function: Callable[[Any, Any, Any], Any] = resolve(function, key)
        self._key = key
        self._takes_batches: bool | None = None

    def __call__(self, achieved: Array, desired: Array) -> Array:
        if self._takes_batches and (values := self._at_once(achieved, desired)) is not None:
            return values
        try:
            values = np.array(
                [np.asarray(self._function(*pair, {})).item() for pair in zip(achieved, desired, strict=True)]
            )
        except Exception as error:
            if (values := self._at_once(achieved, desired)) is None:
                raise ConfigError(
                    f"{self._key} fails on (achieved_goal, desired_goal, info): {type(error).__name__}: {error}. "
                    "A replay stores no info, so that is empty."
                ) from None
        if self._takes_batches is None and len(values) > 1:
            at_once = self._at_once(achieved, desired)
            self._takes_batches = at_once is not None and bool(np.allclose(at_once, values))
        return np.asarray(values, np.float32)

    def _at_once(self, achieved: Array, desired: Array) -> Array | None:
        with suppress(Exception):
            return np.asarray(self._function(achieved, desired, [{}] * len(achieved)), np.float32).reshape(
                len(achieved)
            )
        return None


class Relabelled(NamedTuple):
    steps: Array
    """Which of those that were drawn."""
    goal: Array
    reward: Array
    terminal: Array

    def among(self, own: slice) -> "Relabelled":
        """Those in one learner's part of the draw."""
        if own.start is None:
            return self
        is_own = (own.start <= self.steps) & (self.steps < own.stop)
        return Relabelled(self.steps[is_own] - own.start, *(column[is_own] for column in self[1:]))


class Hindsight:
    """It keeps a list of each episode's places in the ring. They follow from its links, so no checkpoint holds them."""

    def __init__(self, settings: ReplaySettings, ring: Ring) -> None:
        hindsight = settings.learn.replay.hindsight
        assert hindsight is not None
        self._settings, self._ring, self._share = settings, ring, hindsight.goals / (hindsight.goals + 1)
        self._reward = GoalFunction(hindsight.reward, f"{HINDSIGHT}.reward")
        has_ends = hindsight.terminated is not None and not settings.ignore_termination
        self._terminated = GoalFunction(hindsight.terminated, f"{HINDSIGHT}.terminated") if has_ends else None
        self._episodes: dict[int, tuple[list[int], int]] = {}
        """By place: all places of its episode so far, and where among them the later ones begin."""
        self._indexed = 0
        self._index(ring.pinned_rows)

    def relabel(self, places: Array) -> Relabelled:
        """A new goal is what the step itself or a later one of its episode achieved, each as likely."""
        ring = self._ring
        self._index(range(max(self._indexed, ring.written - ring.size), ring.written))
        self._indexed = ring.written
        chosen, picks = np.random.random((len(places), 2)).T
        steps = np.flatnonzero(chosen < self._share)
        places, episodes = places[steps], map(self._episodes.__getitem__, places[steps].tolist())
        later = [
            own[at + int(pick * (len(own) - at))]
            for (own, at), pick in zip(episodes, picks[steps].tolist(), strict=True)
        ]

        achieved, outcomes = ring.columns[f"observation/{ACHIEVED}"], ring.follow(places, 1)[1]
        goal, terminal = achieved[later], ring.columns["terminal"][outcomes]
        if self._terminated is not None and len(
            steps
        ):  # an end that the old goal does not explain, such as a fall, stays
            old_goal = ring.columns[f"observation/{DESIRED}"][places]
            terminal &= self._terminated(achieved[outcomes], old_goal) == 0
            terminal |= self._terminated(achieved[outcomes], goal) != 0
        return Relabelled(steps, goal, self._settings.shaped(self._reward(achieved[outcomes], goal)), terminal)

    def _index(self, rows: Iterable[int]) -> None:
        links, place_of = self._ring.columns, self._ring.place_of
        for row in rows:
            place = int(place_of(row))
            before = int(place_of(previous := int(links["previous"][place])))
            episode = self._episodes[before][0] if previous != NONE and links["next"][before] == row else []
            episode.append(place)
            self._episodes[place] = episode, len(episode)


def check_rewards(reward: GoalFunction, fragment: Fragment) -> None:
    """The function must give the env's own rewards, or steps with new goals would be of another task than the rest."""
    rows, achieved, desired = fragment.rows, fragment.observation[ACHIEVED], fragment.observation[DESIRED]
    computed = reward(achieved[rows + 1], desired[rows])
    differs = ~np.isclose(computed, fragment.reward, 1e-3, 1e-4) & (desired[rows] == desired[rows + 1]).reshape(
        len(rows), -1
    ).all(1)
    if differs.sum() > 1 + len(rows) // 100:  # rounding may tip a goal that is just on the threshold
        raise ConfigError(
            f"{HINDSIGHT}: the env paid {fragment.reward[differs][0]:g} for a step for which the reward function gives "
            f"{computed[differs][0]:g}. If a wrapper changes rewards or goals, give the function that includes it, as "
            "hindsight=dict(reward=...), or use policy.reward_scale."
        )
