"""A trained policy in a user's own program."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, STATE, Flattener
from muster.core.system.errors import MusterError
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot


class Agent:
    """Raw observations in, env-ready actions out. It plays one episode at a time, or one in each of several envs."""

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> None:
        self.version = snapshot.version
        self._spaces = snapshot.spaces
        self._flatten = Flattener(snapshot.spaces)
        self._samples, self._is_stochastic = policy.settings.eval.sample, policy.declaration.is_stochastic
        self._reward_scale = policy.settings.reward_scale
        self._command = policy.sampling_command(snapshot.env_steps, snapshot.version)
        with torch.random.fork_rng(devices=[]):  # building networks must not move the caller's RNG
            self._eval = Actor(policy, "eval", snapshot.spaces, envs=1, in_agent=True)
            self._collect = Actor(policy, "collect", snapshot.spaces, envs=1, in_agent=True)
        for actor in (self._eval, self._collect):
            actor.load(snapshot)
        self._is_first = np.ones(1, bool)

    def reset(self, envs: ArrayLike | None = None) -> None:
        """Call before each episode. It clears the recurrent memory, and that of the preprocessing.

        With `act_batch`, `envs` picks those that start anew, as their indices or as a truth value for each.
        """
        if envs is None or self._is_first.all():
            self._is_first[:] = True
        elif (chosen := np.asarray(envs)).size:
            self._is_first[chosen] = True

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool | None = None) -> Any:
        """The action that the run's evaluations would take.

        `deterministic=True` asks for eval mode's, and False for an exploring one from collect mode.
        """
        return self._act([observation], [action_mask], deterministic)[0]

    def act_batch(self, observations: Any, action_masks: Any = None, deterministic: bool | None = None) -> Any:
        """`act` for several envs, each with its own memory.

        A list of observations gives a list of actions. A vector env's batch gives a batch for its `step`.
        """
        rows = observations if isinstance(observations, list) else _unstack(observations)
        masks = [None] * len(rows) if action_masks is None else _unstack(action_masks)
        if not rows or len(masks) != len(rows):
            raise MusterError(f"act_batch got {len(rows)} observations and {len(masks)} action masks.")
        actions = self._act(rows, masks, deterministic)
        return actions if isinstance(observations, list) else _stack(actions)

    @torch.no_grad()
    def probabilities(self, observation: Any, action_mask: Any = None) -> Array:
        """Of each Discrete action. Like `value`, it does not advance the memory, so ask before `act`."""
        if (action := self._spaces.action).kind != "discrete" or action.shape:
            raise MusterError(f"probabilities is for Discrete actions, and this policy has {action}.")
        mode, inputs = (
            self._eval.mode,
            self._eval.peek(self._raw([observation], [action_mask]), {}, first=self._is_first[0]),
        )
        if not self._is_stochastic:
            return np.asarray(np.arange(action.choices[0]) == int(mode.act(inputs, {}).action[0]), np.float32)
        return np.array(mode.probabilities(inputs)[0].numpy())

    @torch.no_grad()
    def value(self, observation: Any, action_mask: Any = None, *, state: Any = None) -> float:
        """The critic's estimate of the discounted return, in the env's own rewards but for any `reward_clip`.

        A central critic also needs the `state` that it was trained on.
        """
        raw, size = self._raw([observation], [action_mask]), self._spaces.state.size if self._spaces.state else 0
        if size != (0 if state is None else np.size(state)):
            wanted = f"state=env.state(), of {size} numbers" if size else "no state"
            raise MusterError(f"This policy's critic takes {wanted}.")
        extra = {STATE: np.array(state, np.float32).reshape(1, -1)} if size else {}
        inputs = self._eval.peek(raw, extra, first=self._is_first[0])
        return float(self._eval.mode.value(inputs)[0]) / self._reward_scale

    def _act(self, observations: list[Any], masks: list[Any], deterministic: bool | None) -> list[Any]:
        raw, envs = self._raw(observations, masks), np.arange(len(observations))
        explores = self._samples if deterministic is None else not deterministic
        actor, other = (self._collect, self._eval) if explores else (self._eval, self._collect)
        for first in (True, False):
            if len(own := envs[self._is_first == first]):
                for each in (actor, other):
                    each.observe(own, {name: part[own] for name, part in raw.items()}, first=first)
        self._is_first[:] = False
        if other.mode.memory_size:  # its memory must follow too, in case the next call chooses it
            other.act(envs, self._command)
        return actor.act(envs, self._command).env_action

    def _raw(self, observations: list[Any], masks: list[Any]) -> Arrays:
        if len(observations) != len(self._is_first):
            if not self._is_first.all():
                raise MusterError(
                    f"This agent is in the middle of {len(self._is_first)} episodes, and got {len(observations)} "
                    "observations. Call reset() before changing the number of envs."
                )
            self._is_first = np.ones(len(observations), bool)
            for actor in (self._eval, self._collect):
                actor.resize(len(observations))
        rows = map(self._flatten, observations, ({} if mask is None else {MASK: mask} for mask in masks))
        raw = dict(zip(self._spaces.stored, map(np.array, zip(*rows, strict=True)), strict=True))
        if MASK in raw and not self._spaces.has_legal_action(raw[MASK]).all():
            raise MusterError(
                f"This policy needs an {MASK} with a legal action. "
                f"Pass {MASK}=info[{MASK!r}], or {MASK}=env.action_masks()."
            )
        if MASK not in raw and masks[0] is not None:
            raise MusterError(f"This policy was trained on an env without an {MASK}, so it cannot take one.")
        return raw


def _unstack(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        return [dict(zip(batch, row, strict=True)) for row in _unstack(tuple(batch.values()))]
    return list(zip(*map(_unstack, batch), strict=True)) if isinstance(batch, tuple) else list(batch)


def _stack(rows: Sequence[Any]) -> Any:
    if isinstance(rows[0], dict):
        return {key: _stack([row[key] for row in rows]) for key in rows[0]}
    return tuple(map(_stack, zip(*rows, strict=True))) if isinstance(rows[0], tuple) else np.array(rows)
