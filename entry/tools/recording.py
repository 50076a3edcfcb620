"""`muster eval --record`: keeps the episodes that are played, and writes them as a Minari dataset."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.collector.env_set import EnvSet
from muster.collector.rows import News
from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Spaces, nest
from muster.learner.demonstrations import dataset_key, renamed
from muster.policy.networks.encoders import to_gymnasium


@dataclass
class _Episode:
    observations: list[Arrays] = field(default_factory=list)
    actions: list[Any] = field(default_factory=list)
    outcomes: list[tuple[float, bool, bool]] = field(default_factory=list)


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
        for arrivals in (each for each in (news.resets, news.steps) if each is not None):
            for row, env in enumerate(arrivals.envs.tolist()):
                episode = self._playing.setdefault(env, _Episode())
                episode.observations.append({name: part[row] for name, part in arrivals.observation.items()})
                if arrivals is news.steps:
                    episode.outcomes.append((arrivals.reward[row], arrivals.terminated[row], arrivals.truncated[row]))
        return news

    def write(self, folder: Path, seeds: Sequence[int], algorithm: str) -> None:
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

        spaces, action = self.spaces, self.spaces.action
        storage = MinariStorage.new(folder / "data", *_gymnasium_spaces(spaces), jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", folder.name)
        name += "" if re.fullmatch(r".+-v\d+", name) else "-v0"  # Minari's ids have a version
        storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__, "algorithm_name": algorithm})
        for seed in seeds:
            episode = self._by_seed[seed]
            parts = {name: np.array([each[name] for each in episode.observations]) for name in spaces.stored}
            columns = [
                np.array([reduce(getitem, route, each) for each in episode.actions]) for route, _ in action.parts
            ]
            rewards, terminations, truncations = map(list, zip(*episode.outcomes, strict=True))
            truncations[-1] |= not terminations[-1]  # it was cut
            buffer = EpisodeBuffer(
                seed=seed,
                observations=renamed(spaces.nest(parts), dataset_key),
                actions=renamed(action.nest(columns), dataset_key) if columns else np.array(episode.actions),
                rewards=rewards,
                terminations=terminations,
                truncations=truncations,
                infos={MASK: parts[MASK]} if spaces.mask_in == "info" else None,
            )
            storage.update_episodes([buffer])


def _gymnasium_spaces(spaces: Spaces) -> tuple[Any, Any]:
    leaves = [(spaces.routes[name], to_gymnasium(space)) for name, space in spaces.observation.items()]
    leaves += [((MASK,), to_gymnasium(spaces.stored[MASK]))] if spaces.mask_in == "observation" else []
    actions = [(route, to_gymnasium(part)) for route, part in spaces.action.parts or [((), spaces.action)]]
    return _branches(nest(leaves)), _branches(nest(actions))


def _branches(tree: Any) -> Any:
    if isinstance(tree, dict):
        return gymnasium.spaces.Dict({dataset_key(key): _branches(branch) for key, branch in tree.items()})
    return gymnasium.spaces.Tuple(map(_branches, tree)) if isinstance(tree, tuple) else tree
