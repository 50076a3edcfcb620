"""Hindsight replay (Andrychowicz et al. 2017): a step is learned from as if a later outcome had been its goal."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from muster.core.config.code import resolve
from muster.core.config.combinations import Unfit
from muster.core.data.archive import Array
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import Space, Spaces
from muster.core.system.errors import ConfigError
from muster.policy.context import Context
from muster.policy.replay.ring import Ring
from muster.policy.replay.rounds import HINDSIGHT, HindsightSettings, ReplaySettings
from muster.policy.replay.sampler import Windows
from muster.policy.state import SharedState

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_TRIAL_PAIRS = 256


class GoalFunction:
    """Calls a function like `compute_reward` on [steps, ...] goals. Many envs' take only one pair at a time."""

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
            values = self._function(achieved, desired, [{}] * len(achieved))
            return np.asarray(values, np.float32).reshape(len(achieved))
        return None


class Hindsight:
    """A transform that gives windows new goals, with the rewards and ends that follow from those."""

    def __init__(self, settings: ReplaySettings, own: HindsightSettings, spaces: Spaces, state: SharedState) -> None:
        _check_goals(spaces, state.context)
        self._settings, self._share = settings, own.goals / (own.goals + 1)
        self._reward, self._terminated = _goal_functions(own, spaces.stored[ACHIEVED], state.context)
        self.best_rewards = np.full(2, -np.inf)
        """The highest reward of a step that did not terminate its episode, and of one that did."""
        self._episodes: dict[Ring, _Episodes] = {}
        state.pooled_parts = ACHIEVED, DESIRED  # any achieved goal may be a desired one
        state.context.checks.append(self._check_rewards)

    def relabel(self, windows: Windows) -> Windows:
        """Give some windows a new goal: what their first step or a random later one of its episode achieved."""
        ring = windows.ring
        if ring not in self._episodes:
            self._episodes[ring] = _Episodes(ring)
        luck, picks = np.random.random((windows.places.shape[1], 2)).T
        is_chosen = luck < self._share
        achieved, goal = ring.columns[f"observation/{ACHIEVED}"], ring.columns[f"observation/{DESIRED}"][windows.places]
        time, window = np.nonzero(windows.is_step & is_chosen)
        if not len(time):
            return windows
        outcome, old_goal = achieved[windows.places[time + 1, window]], goal[time, window]
        goal[:, is_chosen] = achieved[self._episodes[ring].later(windows.places[0, is_chosen], picks[is_chosen])]

        reward, terminal = windows.reward.copy(), windows.terminal.copy()
        reward[time, window] = self._settings.shaped(self._reward(outcome, goal[time, window]))
        ends = terminal[time + 1, window]
        paid = windows.reward[time, window]
        if ends.any():  # an end that the old goal does not explain, such as a crash, stays
            ends[ends] = ~self._is_end(outcome[ends], old_goal[ends], paid[ends])
        terminal[time + 1, window] = ends | self._is_end(outcome, goal[time, window], reward[time, window])
        if ends.any():  # and so does its penalty, or else crashing would be a way out of negative rewards
            penalty = paid[ends] - self._settings.shaped(self._reward(outcome[ends], old_goal[ends]))
            reward[time[ends], window[ends]] += np.minimum(penalty, 0)
        is_step = windows.is_step & ~np.logical_or.accumulate(terminal[:-1])
        return windows._replace(is_step=is_step, reward=reward, terminal=terminal, replaced={DESIRED: goal})

    def note_ends(self, reward: Array, terminated: Array) -> None:
        best = [reward[steps].max(initial=-np.inf) for steps in (~terminated, terminated)]
        self.best_rewards = np.maximum(self.best_rewards, best)

    def _is_end(self, achieved: Array, goal: Array, reward: Array) -> Array:
        """Return whether reaching the goal ends the episode there.

        Without a function for that, the env's steps tell: if some that terminated paid more than any that went on,
        the env stops at its goal, and so would any step that pays more than those.
        """
        going_on, ending = self.best_rewards
        if self._settings.ignore_termination:
            return np.zeros(len(reward), bool)
        if self._terminated is not None:
            return np.asarray(self._terminated(achieved, goal) != 0)
        if not -np.inf < going_on < ending:
            return np.zeros(len(reward), bool)
        return np.asarray(reward > going_on + 1e-3 * (ending - going_on))  # with room for rounding

    def _check_rewards(self, steps: Fragment) -> None:
        """Check that the reward function gives the env's own rewards, or new goals would make another task."""
        rows, achieved, desired = steps.rows, steps.observation[ACHIEVED], steps.observation[DESIRED]
        computed = self._reward(achieved[rows + 1], desired[rows])
        keeps_goal = (desired[rows] == desired[rows + 1]).reshape(len(rows), -1).all(1)
        is_penalty = steps.terminated & (steps.reward < computed)
        differs = keeps_goal & ~is_penalty & ~np.isclose(computed, steps.reward, 1e-3, 1e-4)
        if differs.sum() > 1 + len(rows) // 100:  # rounding may tip a goal that is just on the threshold
            raise ConfigError(
                f"{HINDSIGHT}: the env paid {steps.reward[differs][0]:g} for a step for which the reward function "
                f"gives {computed[differs][0]:g}. If env.controls changes the reward, keep that control constant. If a "
                "wrapper does, give the function that includes it as hindsight=dict(reward=...), or use "
                "policy.reward_scale."
            )
        self.note_ends(self._settings.shaped(steps.reward), steps.terminated)


class _Episodes:
    """Lists each episode's places in a ring. They follow from its links, so no checkpoint holds them."""

    def __init__(self, ring: Ring) -> None:
        self._ring, self._indexed = ring, 0
        self._by_place: dict[int, tuple[list[int], int]] = {}
        """For each place: all places of its episode so far, and where among them the later ones begin."""

    def later(self, places: Array, picks: Array) -> list[int]:
        """Return a later place in each place's episode: the next for a pick of 0, and the last for nearly 1."""
        ring = self._ring
        for row in range(max(self._indexed, ring.written - ring.size), ring.written):
            place = row % ring.size
            previous = int(ring.columns["previous"][place])
            is_linked = previous >= 0 and ring.columns["next"][previous % ring.size] == row
            episode = self._by_place[previous % ring.size][0] if is_linked else []
            episode.append(place)
            self._by_place[place] = episode, len(episode)
        self._indexed = ring.written
        found = zip(map(self._by_place.__getitem__, places.tolist()), picks.tolist(), strict=True)
        return [episode[first + int(pick * (len(episode) - first))] for (episode, first), pick in found]


def _check_goals(spaces: Spaces, context: Context) -> None:
    parts = spaces.stored
    for name in (ACHIEVED, DESIRED):
        is_changed = context.treatment(name)[0]
        Unfit.HINDSIGHT_PREPROCESS.refuse_if(is_changed, f"Give the step that changes {name} keys=['observation'].")
    if not {ACHIEVED, DESIRED} <= parts.keys() or parts[ACHIEVED].shape != parts[DESIRED].shape:
        listing = ", ".join(f"{name}: {space}" for name, space in parts.items())
        raise ConfigError(
            f"{HINDSIGHT} needs an {ACHIEVED} and a {DESIRED} of one shape, but the policy sees {listing}."
        )
    is_uneven = context.treatment(ACHIEVED) != context.treatment(DESIRED)
    Unfit.HINDSIGHT_PREPROCESS.refuse_if(is_uneven, "Have normalize name both goals, or neither.")


def _goal_functions(own: HindsightSettings, goal: Space, context: Context) -> tuple[GoalFunction, GoalFunction | None]:
    """Return the functions for the reward and for termination. Each is the config's, or else the env's."""
    reward, terminated = own.reward, own.terminated
    if reward is None or terminated is None:
        pairs = _trial_pairs(goal)
        of_env = [_env_function(context, name, pairs) for name in ("compute_reward", "compute_terminated")]
        reward, terminated = reward or of_env[0], terminated or of_env[1]
    if reward is None:
        raise ConfigError(
            f"{HINDSIGHT}: the env has no compute_reward, or is external. Add it, or give hindsight=dict(reward=...)."
        )
    reward = GoalFunction(reward, f"{HINDSIGHT}.reward")
    return reward, GoalFunction(terminated, f"{HINDSIGHT}.terminated") if terminated else None


def _env_function(context: Context, name: str, pairs: tuple[Array, Array]) -> Any:
    """Return the env's function of this name, or None. Refuse one that a curriculum changes."""
    if (function := context.env_function(name)) is None:
        return None
    try:
        function(pairs[0][0], pairs[1][0], {})
    except NotImplementedError:  # Gymnasium's base class declares it, and an env may leave it unwritten
        return None
    except Exception:  # reported when the function is needed
        pass
    batched = GoalFunction(function, name)
    control = context.changing_control(lambda: batched(*pairs))
    Unfit.HINDSIGHT_CONTROL.refuse_if(control, f"env.controls: {control!r} changes {name}, so give it one value.")
    return function


def _trial_pairs(goal: Space) -> tuple[Array, Array]:
    """Return made-up achieved and desired goals, from nearly equal to far apart."""
    random, shape = np.random.default_rng(0), (_TRIAL_PAIRS, *goal.shape)
    low, high = np.clip(goal.bounds, -100, 100)
    desired, far = random.uniform(low, high, (2, *shape))
    rounding = 0 if np.dtype(goal.dtype).kind == "f" else random.random(shape)
    achieved = desired + ((far - desired).T * np.geomspace(1e-5, 1, _TRIAL_PAIRS)).T
    return (achieved + rounding).astype(goal.dtype), (desired + rounding).astype(goal.dtype)
