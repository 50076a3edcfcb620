"""Loads a stored policy for a user's own program."""

import os
from pathlib import Path

from muster.core.config.source import ConfigLike, ConfigSource
from muster.policy.runtime.agent import Agent
from muster.policy.runtime.configured import ConfiguredPolicy
from muster.policy.runtime.snapshot import Snapshot


def load(path: str | os.PathLike[str], config: ConfigLike | None = None) -> Agent:
    """Load a snapshot, or a run folder's best one. `config` supplies your own code, if the policy has any."""
    snapshot, policy = read_policy(Path(path), None if config is None else ConfigSource.of(config))
    return Agent(snapshot, policy)


def read_policy(path: Path, source: ConfigSource | None) -> tuple[Snapshot, ConfiguredPolicy]:
    snapshot = Snapshot.read(path)
    local = None if source is None else source.load().config
    return snapshot, ConfiguredPolicy.stored(snapshot.config, local)
