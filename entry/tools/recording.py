"""Keeps the episodes that `muster eval` plays: for `--trace`, and for `--record` to write as a Minari dataset."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.rows import News
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import Space


@dataclass
class Recorded:
    observations: list[Arrays] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    end: str = "lost"
    """How the episode has ended: "terminated", "truncated" or "failed", unless its env broke off."""

    def action_columns(self, space: Space) -> list[Array]:
        """Return the actions as an array for each part of the space, or as one if it has no parts."""
        routes = [route for route, _ in space.parts] or [()]
        return [np.array([reduce(getitem, route, each) for each in self.actions]) for route in routes]


class RecordedEnvs(EnvSet):
    """Envs that keep their episodes. One that is played again, as after a failure, replaces that of its seed."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self.by_seed: dict[int | None, Recorded] = {}
        self._playing: dict[int, Recorded] = {}
        super().__init__(*arguments, **options)

    def reset(self, env: int, seed: int | None = None) -> None:
        self.by_seed[seed] = self._playing[env] = Recorded()
        super().reset(env, seed)

    def step(self, envs: Array, actions: Sequence[Any]) -> None:
        for env, action in zip(envs.tolist(), actions, strict=True):
            self._playing[env].actions.append(deepcopy(action))
        super().step(envs, actions)

    def receive(self) -> News:
        news = super().receive()
        for env in news.lost:
            self._playing.get(env, Recorded()).end = "lost"
            self._playing[env] = Recorded()
        for arrivals in filter(None, (news.resets, news.steps)):
            for row, env in enumerate(arrivals.envs.tolist()):
                episode = self._playing.setdefault(env, Recorded())
                episode.observations.append({name: part[row] for name, part in arrivals.observation.items()})
                if arrivals is news.steps:
                    episode.rewards.append(arrivals.reward[row])
                    has_failed = arrivals.failed.size and arrivals.failed[row]
                    episode.end = "failed" if has_failed else "terminated" if arrivals.terminated[row] else "truncated"
        return news

    def write(self, folder: Path, seeds: Sequence[int], algorithm: str) -> None:
        from muster.entry.tools.minari_writer import MinariWriter  # which needs an extra

        writer, action = MinariWriter(folder, self.spaces, algorithm_name=algorithm), self.spaces.action
        for seed in seeds:
            episode = self.by_seed[seed]
            parts = {name: np.array([each[name] for each in episode.observations]) for name in self.spaces.stored}
            columns = episode.action_columns(action)
            actions, terminated = action.nest(columns) if action.parts else columns[0], episode.end != "truncated"
            writer.add(parts, actions, np.array(episode.rewards), terminated=terminated, info={}, seed=seed)
        writer.flush()
