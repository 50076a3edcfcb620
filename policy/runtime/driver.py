"""Drives collect or eval mode over a set of envs, keeping each env's memory apart."""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from muster.core.data.actions import EnvActions
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import Spaces, as_declared
from muster.core.protocol.messages import Command
from muster.core.system.errors import BadValue, ConfigError
from muster.policy.contract import ActMode
from muster.policy.networks.encoders import example_of
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.settings import PolicySettings
from muster.policy.state import ModeName
from muster.policy.tape import taped
from muster.policy.tensors import Inputs, on_device, to_arrays, to_tensors


class Acted(NamedTuple):
    """One row per env that acted."""

    env_action: list[object]
    """A plain int for a Discrete space, dicts and tuples for such spaces, and an array for any other."""
    action: Array
    observation: Arrays
    memory: Array
    """The memory from before the action."""
    record: Arrays


@torch.no_grad()
@torch.random.fork_rng(devices=[])
def shares_memory(evaluating: ActMode[Any], collecting: ActMode[Any], command: Command) -> bool:
    """Return whether collect mode's memory begins with a copy of eval mode's, so that either can keep that up for both.

    It does when they run the same recurrent layers. One step on random inputs tells.
    """
    size, rows = evaluating.memory_size, 16
    if not 0 < size <= collecting.memory_size:
        return size == 0
    parts = to_tensors({name: example_of(space, rows) for name, space in evaluating.spaces.stored.items()})
    parts = {name: part + torch.rand_like(part) if part.is_floating_point() else part for name, part in parts.items()}
    inputs = evaluating.state.inputs(parts, torch.rand(rows, collecting.memory_size))
    ours = evaluating.act(inputs._replace(memory=inputs.memory[:, :size].clone()), {}).memory
    theirs = collecting.act(inputs._replace(episode=torch.zeros(rows, 2, dtype=torch.int64)), command).memory
    return ours is not None and theirs is not None and torch.equal(ours, theirs[:, :size])


class Driver:
    """Runs an act mode on any subset of the envs: `observe` what they gave, then `act` on it."""

    def __init__(
        self,
        policy: ConfiguredPolicy,
        mode: ModeName,
        spaces: Spaces,
        envs: int,
        *,
        in_agent: bool = False,
        is_vector: bool = False,
    ) -> None:
        """Build the mode. `in_agent` does without a tape, which cannot be pickled, and lets eval mode read a critic.

        With `is_vector`, the env's actions come as arrays with a row for each env, and not in a list.
        """
        self.mode: ActMode[PolicySettings]
        reads_all = in_agent and mode == "eval"
        self.mode, self._pipeline = policy.build(mode, spaces, policy.acting_device, reads_all=reads_all)
        self._name, self._spaces = mode, spaces
        self._taped_decide = self._decide if in_agent else taped(self.mode, self._decide)
        to_env = EnvActions(spaces.action)
        self._to_env: Callable[[Array], Any] = to_env.in_rows if is_vector else to_env.each
        self._labels_episodes = mode == "collect" and not policy.pacing.unit.has_steps
        self.resize(envs)

    def resize(self, envs: int) -> None:
        """Set the number of envs, and forget all that was observed."""
        self._envs = envs
        self._observation = {name: example_of(space, envs) for name, space in self._pipeline.spaces.stored.items()}
        self._memory = np.zeros((envs, self.mode.memory_size), np.float32)
        self._pipeline_memory: list[Tensor] = []
        self.episode = np.zeros((envs, 2), np.int64) if self._labels_episodes else None
        """Each env's `Inputs.episode`. The caller keeps it up to date."""

    def load(self, snapshot: Snapshot) -> None:
        self.mode.state.load(snapshot.state)

    def observe(self, envs: Array, raw: Arrays, *, first: bool) -> Arrays:
        """Take in observations, the `first` of their episodes or not. Return them as they are stored."""
        observation = raw if self._pipeline.is_identity else self._preprocess(envs, raw, first)
        for name, part in observation.items():
            self._observation[name][envs] = part
        if first and self._memory.size:
            self._memory[envs] = 0
        return observation

    def act(self, envs: Array, command: Command) -> Acted:
        observation = {name: part.take(envs, 0) for name, part in self._observation.items()}
        memory = self._memory.take(envs, 0)
        episode = None if self.episode is None else self.episode[envs]
        action, record, new_memory = self._taped_decide(observation, memory, episode, command)
        if new_memory is not None:
            self._memory[envs] = new_memory
        return Acted(self._to_env(action), action, observation, memory, record)

    def copy_memory(self, other: "Driver") -> None:
        """Take over the front of the memory from a driver whose mode `shares_memory` with this one's."""
        size = min(self.mode.memory_size, other.mode.memory_size)
        self._memory[:, :size] = other._memory[:, :size]

    def remembers(self, part: str) -> bool:
        """Return whether the preprocessing holds earlier values of the part."""
        memories = zip(self._pipeline.memory_owners, self._pipeline_memory, strict=False)
        return any(owner == part and memory.numel() for owner, memory in memories)

    @torch.no_grad()
    def _decide(
        self, observation: Arrays, memory: Array, episode: Array | None, command: Command
    ) -> tuple[Array, Arrays, Array | None]:
        """Return the action, records and memory. They are cloned, since a user's mode may reuse its tensors."""
        state = self.mode.state
        parts = {name: on_device(part, state.device) for name, part in observation.items()}
        inputs = state.inputs(parts, on_device(memory, state.device))
        decision = self.mode.act(inputs._replace(episode=to_tensors(episode)), command)
        record = {name: column.clone().cpu().numpy() for name, column in decision.record.items()}
        new_memory = to_arrays(decision.memory) if self.mode.memory_size else None
        return decision.action.clone().cpu().numpy(), record, new_memory

    @torch.no_grad()
    def peek(self, raw: Arrays, state: Arrays, *, first: bool) -> Inputs:
        """Return the inputs that this observation would give in the first env. Nothing is remembered."""
        trial, envs = copy.copy(self), np.zeros(1, np.int64)
        trial._observation, trial._memory, trial._pipeline_memory = copy.deepcopy(
            (self._observation, self._memory, self._pipeline_memory)
        )
        stored = trial.observe(envs, raw, first=first)
        return self.mode.state.inputs(to_tensors(stored | state), torch.from_numpy(trial._memory[envs]))

    def try_once(self, command: Command) -> None:
        """Act once on made-up observations, so that a mode that cannot work is refused before any training."""
        envs = np.arange(self._envs)
        raw = {name: example_of(space, self._envs) for name, space in self._spaces.stored.items()}
        self.observe(envs, raw, first=True)
        try:
            self.act(envs, command)
        except AttributeError as error:
            if error.obj is not self.mode:
                raise
            raise ConfigError(
                f"policy: {self._name} mode reads self.{error.name}, which it does not have. Modes share "
                f"nothing but declared state: return it from the policy's `state` function as "
                f"Shared(..., read_by=[{self._name!r}]), and read it as self.state[{error.name!r}]."
            ) from None

    @torch.inference_mode()
    def _preprocess(self, envs: Array, raw: Arrays, first: bool) -> Arrays:
        rows = torch.from_numpy(envs)
        before = None if first else [memory[rows] for memory in self._pipeline_memory]
        parts, after = self._pipeline({name: torch.from_numpy(part) for name, part in raw.items()}, before)
        if not self._pipeline_memory:
            self._pipeline_memory = [memory.new_zeros(self._envs, *memory.shape[1:]) for memory in after]
        for store, memory in zip(self._pipeline_memory, after, strict=True):
            store[rows] = memory
        try:
            return {
                name: as_declared(part.numpy(), self._observation[name].dtype, name) for name, part in parts.items()
            }
        except BadValue as error:
            raise ConfigError(f"policy.preprocess: after its steps, {error}") from None
