"""`muster eval --record`: keeps the episodes that are played, and writes them as a Minari dataset."""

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
from muster.entry.tools.minari_writer import MinariWriter


@dataclass
class _Episode:
    observations: list[Arrays] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    terminated: bool = False


class RecordedEnvs(EnvSet):
    """Envs that keep their episodes. One that is played again, as after a failure, replaces that of its seed."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._by_seed: dict[int | None, _Episode] = {}
        self._playing: dict[int, _Episode] = {}
        super().__init__(*arguments, **options)

    def reset(self, env: int, seed: int | None = None) -> None:
        self._by_seed[seed] = self._playing[env] = _Episode()
        super().reset(env, seed)

    def step(self, envs: Array, actions: Sequence[Any]) -> None:
        for env, action in zip(envs.tolist(), actions, strict=True):
            self._playing[env].actions.append(deepcopy(action))
        super().step(envs, actions)

    def receive(self) -> News:
        news = super().receive()
        for env in news.lost:
            self._playing[env] = _Episode()
        for arrivals in filter(None, (news.resets, news.steps)):
            for row, env in enumerate(arrivals.envs.tolist()):
                episode = self._playing.setdefault(env, _Episode())
                episode.observations.append({name: part[row] for name, part in arrivals.observation.items()})
                if arrivals is news.steps:
                    episode.rewards.append(arrivals.reward[row])
                    episode.terminated = bool(arrivals.terminated[row])
        return news

    def write(self, folder: Path, seeds: Sequence[int], algorithm: str) -> None:
        writer, action = MinariWriter(folder, self.spaces, algorithm_name=algorithm), self.spaces.action
        for seed in seeds:
            episode = self._by_seed[seed]
            parts = {name: np.array([each[name] for each in episode.observations]) for name in self.spaces.stored}
            routes = [route for route, _ in action.parts]
            columns = [np.array([reduce(getitem, route, each) for each in episode.actions]) for route in routes]
            actions = action.nest(columns) if columns else np.array(episode.actions)
            writer.add(parts, actions, np.array(episode.rewards), terminated=episode.terminated, info={}, seed=seed)
        writer.flush()
