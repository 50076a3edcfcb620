"""A trained policy in a user's own program."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from muster.core.config.code import restore_code
from muster.core.config.source import ConfigLike, ConfigSource
from muster.core.data.spaces import MASK, Flattener
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import MusterError
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot

_ONE_ENV = np.zeros(1, np.int64)


class Agent:
    """Plays one episode at a time: raw observations in, env-ready actions out."""

    def __init__(self, snapshot: Snapshot, policy: ConfiguredPolicy) -> None:
        self.version = snapshot.version
        self._spaces = snapshot.spaces
        self._flatten = Flattener(snapshot.spaces)
        self._command = policy.command(Counters(snapshot.env_steps, snapshot.version))
        with torch.random.fork_rng(devices=[]):  # building networks must not move the caller's RNG
            self._eval = Actor(policy, "eval", snapshot.spaces, envs=1, may_tape=False)
            self._collect = Actor(policy, "collect", snapshot.spaces, envs=1, may_tape=False)
        for actor in (self._eval, self._collect):
            actor.mode.state.load(snapshot.state)
        self._is_first = True

    def reset(self) -> None:
        """Call before each episode. It clears the recurrent memory, and that of the preprocessing."""
        self._is_first = True

    def act(self, observation: Any, action_mask: Any = None, deterministic: bool = True) -> Any:
        """The action of eval mode, or with `deterministic=False` an exploring one from collect mode."""
        info: Mapping[str, Any] = {} if action_mask is None else {MASK: action_mask}
        parts = self._flatten(observation, info)
        raw = {name: np.array([part]) for name, part in zip(self._spaces.stored, parts, strict=True)}
        if MASK in raw and not self._spaces.has_legal_action(raw[MASK])[0]:
            raise MusterError(
                f"This policy needs an {MASK} with a legal action. "
                f"Pass {MASK}=info[{MASK!r}], or {MASK}=env.action_masks()."
            )
        if MASK not in raw and action_mask is not None:
            raise MusterError(f"This policy was trained on an env without an {MASK}, so it cannot take one.")
        actor, other = (self._eval, self._collect) if deterministic else (self._collect, self._eval)
        for each in (actor, other):
            each.observe(_ONE_ENV, raw, first=self._is_first)
        self._is_first = False
        if other.mode.memory_size:  # its memory must follow too, in case the next call chooses it
            other.act(_ONE_ENV, self._command)
        return actor.act(_ONE_ENV, self._command).env_action[0]


def load(path: str | os.PathLike[str], config: ConfigLike | None = None) -> Agent:
    """Load a snapshot, or a run folder's best one. `config` supplies your own code, if the policy has any."""
    return Agent(*read_policy(Path(path), None if config is None else ConfigSource.of(config)))


def read_policy(path: Path, source: ConfigSource | None) -> tuple[Snapshot, ConfiguredPolicy]:
    snapshot = Snapshot.read(path)
    local = None if source is None else source.load().config
    return snapshot, ConfiguredPolicy.parse(restore_code(snapshot.config["policy"], local, ("policy",)))
