"""A trained policy in a user's own program."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, STATE, UNNAMED, Flattener, Spaces
from muster.core.system.errors import BadValue, MusterError
from muster.policy.networks.encoders import example_of
from muster.policy.observations.pipeline import for_actor
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.driver import Driver, shares_memory
from muster.policy.runtime.readings import refuse_bad_readings, sound_ranges
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.runtime.thread_pool import one_thread_if_small
from muster.policy.tensors import Inputs


class Agent:
    """Turns raw observations into an env's actions. It plays one episode at a time, or one in each of several envs.

    With a policy of several agents, each call names one with `agent=`, and each name has its own memory.
    A bad reading raises `MusterError` and changes no memory. Calls from several threads take turns.
    """

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> None:
        self.version = snapshot.version
        self.groups = {name: group.agents for name, group in snapshot.spaces.groups.items()}
        self._policy = policy
        self._lock = threading.Lock()
        self._weights = sum(array.size for arrays in snapshot.state.values() for array in arrays.values())
        with self._turn():
            self._players = {
                agent: _Player(snapshot.of_group(name) if name else snapshot, policy)
                for name, group in snapshot.spaces.by_group.items()
                for agent in group.agents
            }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}  # a lock cannot be pickled or copied

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def reset(self, envs: ArrayLike | None = None, *, agent: object = None) -> None:
        """Clear all agents' recurrent memory, and that of the preprocessing. Call it before each episode.

        With `act_batch`, `envs` picks those that start anew, as their indices or as a truth value for each.
        """
        with self._lock:
            for player in self._players.values() if agent is None else [self._player(agent)]:
                if envs is None or player.is_first.all():
                    player.is_first[:] = True
                elif (chosen := np.asarray(envs)).size:
                    player.is_first[chosen] = True

    def act(
        self, observation: Any, action_mask: Any = None, deterministic: bool | None = None, *, agent: object = None
    ) -> Any:
        """Return the action that the run's evaluations would take.

        `deterministic=True` asks for eval mode's, and False for an exploring one from collect mode.
        """
        with self._turn():
            return self._player(agent).act([observation], [action_mask], deterministic)[0]

    def act_batch(
        self, observations: Any, action_masks: Any = None, deterministic: bool | None = None, *, agent: object = None
    ) -> Any:
        """Act for several envs, each with its own memory.

        A list of observations gives a list of actions. A vector env's batch gives a batch for its `step`.
        """
        rows = observations if isinstance(observations, list) else _unstack(observations)
        masks = [None] * len(rows) if action_masks is None else _unstack(action_masks)
        if not rows or len(masks) != len(rows):
            raise MusterError(f"act_batch got {len(rows)} observations and {len(masks)} action masks.")
        with self._turn(len(rows)):
            actions = self._player(agent).act(rows, masks, deterministic)
        return actions if isinstance(observations, list) else _stack(actions)

    @torch.no_grad()
    def probabilities(self, observation: Any, action_mask: Any = None, *, agent: object = None) -> Array:
        """Return each Discrete action's probability. Like `value`, it leaves the memory as it is: ask before `act`."""
        player = self._player(agent)
        if (action := player.spaces.action).kind != "discrete" or action.shape:
            raise MusterError(f"probabilities is for Discrete actions, and this policy has {action}.")
        with self._turn():
            mode, inputs = player.eval.mode, player.peek(observation, action_mask)
            if not self._policy.declaration.is_stochastic:
                return np.asarray(np.arange(action.choices[0]) == int(mode.act(inputs, {}).action[0]), np.float32)
            return np.array(mode.probabilities(inputs)[0].numpy())

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None, *, state: Any = None, agent: object = None) -> float:
        """Return the critic's estimate of the discounted return, in the env's own rewards but for any `reward_clip`.

        Under `policy.constraints` it is of the rewards with their costs taken off.
        A central critic also needs the `state` that it was trained on, and any critic its `critic_only` parts.
        """
        player = self._player(agent)
        size = player.spaces.state.size if player.spaces.state else 0
        if size != (0 if state is None else np.size(state)):
            wanted = f"state=env.state(), of {size} numbers" if size else "no state"
            raise MusterError(f"This policy's critic takes {wanted}.")
        extra = {STATE: np.array(state, np.float32).reshape(1, -1)} if size else {}
        with self._turn():
            value = player.eval.mode.value(player.peek_as_critic(observation, action_mask, extra))
        return float(value[0]) / self._policy.settings.reward_scale

    @contextmanager
    def _turn(self, rows: int = 1) -> Iterator[None]:
        """Keep other threads out, since all calls share the players' buffers, and choose the threads to compute in."""
        with self._lock, one_thread_if_small(rows * self._weights):
            yield

    def _player(self, agent: object) -> "_Player":
        if (player := self._players.get(UNNAMED if agent is None else str(agent))) is not None:
            return player
        if not self.groups:
            raise MusterError(f"This policy has one agent, so it takes no agent={agent!r}.")
        given = "" if agent is None else f", not {agent!r}"
        raise MusterError(f"This policy has several agents. Pass agent= one of {', '.join(self._players)}{given}.")


class _Player:
    """One agent's modes, with its memory of each env."""

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> None:
        self.spaces = for_actor(snapshot.spaces, policy.settings.critic_only)
        hidden = {name: part for name, part in snapshot.spaces.observation.items() if name not in self.spaces.routes}
        self._reader = _Reader(self.spaces)
        self._critic_reader = _Reader(snapshot.spaces.model_copy(update={"observation": hidden, "mask_in": None}))
        self._has_gap = False
        """Whether `act` has lacked the `critic_only` parts at some step of the episode."""
        self._samples = policy.settings.eval.sample
        self._command = policy.sampling_command(snapshot.env_steps, snapshot.version)
        with torch.random.fork_rng(devices=[]):  # building networks must not move the caller's RNG
            self.eval = Driver(policy, "eval", snapshot.spaces, envs=1, in_agent=True)
            self._collect = Driver(policy, "collect", snapshot.spaces, envs=1, in_agent=True)
        for driver in (self.eval, self._collect):
            driver.load(snapshot)
        self._shares_memory = shares_memory(self.eval.mode, self._collect.mode, self._command)
        self.is_first = np.ones(1, bool)
        """For each env: whether its next observation begins an episode."""

    def peek(self, observation: Any, mask: Any) -> Inputs:
        raw = self._raw([observation], [mask]) | self._critic_reader.stand_ins(1)
        return self.eval.peek(raw, {}, first=self.is_first[0])

    def peek_as_critic(self, observation: Any, mask: Any, state: Arrays) -> Inputs:
        raw, hidden = self._raw([observation], [mask]), list(self._critic_reader.parts)
        try:
            raw |= self._critic_reader.read([observation], [None])
        except BadValue as error:
            raise MusterError(f"`value` also needs the parts that only critics see, {hidden}: {error}") from None
        if self._has_gap and not self.is_first[0] and any(map(self.eval.remembers, hidden)):
            raise MusterError(
                f"`value` needs the history of {hidden}, which only critics see. Give them to `act` too, at each step."
            )
        return self.eval.peek(raw, state, first=self.is_first[0])

    def act(self, observations: list[Any], masks: list[Any], deterministic: bool | None) -> list[Any]:
        raw, envs = self._raw(observations, masks), np.arange(len(observations))
        if self._critic_reader.parts:
            raw |= self._critic_parts_if_given(observations)
        explores = self._samples if deterministic is None else not deterministic
        driver, other = (self._collect, self.eval) if explores else (self.eval, self._collect)
        for first in (True, False):
            if len(own := envs[self.is_first == first]):
                for each in (driver, other):
                    each.observe(own, {name: part[own] for name, part in raw.items()}, first=first)
        self.is_first[:] = False
        actions = driver.act(envs, self._command).env_action
        if self._shares_memory:  # the other's memory must follow too, in case the next call chooses it
            other.copy_memory(driver)
        elif other.mode.memory_size:
            other.act(envs, self._command)
        return actions

    def _critic_parts_if_given(self, observations: list[Any]) -> Arrays:
        """Return the `critic_only` parts, or stand-ins. Acting never reads them, but `value` may need their history."""
        if self.is_first[0]:
            self._has_gap = False
        try:
            return self._critic_reader.read(observations, [None] * len(observations))
        except BadValue:
            self._has_gap = True
            return self._critic_reader.stand_ins(len(observations))

    def _raw(self, observations: list[Any], masks: list[Any]) -> Arrays:
        if len(observations) != len(self.is_first):
            if not self.is_first.all():
                raise MusterError(
                    f"This agent is in the middle of {len(self.is_first)} episodes, and got {len(observations)} "
                    "observations. Call reset() before changing the number of envs."
                )
            self.is_first = np.ones(len(observations), bool)
            for driver in (self.eval, self._collect):
                driver.resize(len(observations))
        raw = self._reader.read(observations, masks)
        if MASK in raw and not self.spaces.has_legal_action(raw[MASK]).all():
            raise MusterError(
                f"This policy needs an {MASK} with a legal action. "
                f"Pass {MASK}=info[{MASK!r}], or {MASK}=env.action_masks()."
            )
        if MASK not in raw and masks[0] is not None:
            raise MusterError(f"This policy was trained on an env without an {MASK}, so it cannot take one.")
        return raw


class _Reader:
    """Takes observations apart into arrays [rows, ...], and refuses bad readings."""

    def __init__(self, spaces: Spaces) -> None:
        self.parts, self._flatten, self._ranges = spaces.stored, Flattener(spaces), sound_ranges(spaces.observation)

    def read(self, observations: list[Any], masks: list[Any]) -> Arrays:
        rows = map(self._flatten, observations, ({} if mask is None else {MASK: mask} for mask in masks))
        with np.errstate(over="ignore"):  # what overflows its dtype is refused below
            raw = dict(zip(self.parts, map(np.array, zip(*rows, strict=True)), strict=True))
        refuse_bad_readings(raw, self._ranges)
        return raw

    def stand_ins(self, rows: int) -> Arrays:
        return {name: example_of(space, rows) for name, space in self.parts.items()}


def _unstack(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in _unstack(tuple(batch.values()))]
    return list(zip(*map(_unstack, batch), strict=True)) if isinstance(batch, tuple) else list(batch)


def _stack(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(_stack, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.array(rows)
