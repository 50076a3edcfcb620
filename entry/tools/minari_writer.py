"""Writes episodes as a new Minari dataset, without loss."""

import re
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.data.spaces import MASK, Spaces, nest
from muster.learner.minari_reader import dataset_key, renamed
from muster.policy.networks.encoders import to_gymnasium

_HELD_BYTES, _HELD_EPISODES = 2**24, 256
"""How much is held before a write, as Minari opens its files anew for each one."""


class MinariWriter:
    def __init__(self, folder: Path, spaces: Spaces, **metadata: str) -> None:
        import minari
        from minari.dataset.minari_storage import MinariStorage

        self._spaces = spaces
        self._storage = MinariStorage.new(folder / "data", *_gymnasium_spaces(spaces), jpeg_encoding=False)
        name = re.sub(r"[^-\w]", "_", folder.name)
        if not re.fullmatch(r".+-v\d+", name):  # Minari's ids have a version
            name += "-v0"
        self._storage.update_metadata({"dataset_id": name, "minari_version": minari.__version__} | metadata)
        self._held: list[Any] = []
        self._held_bytes = 0

    def add(
        self, parts: Arrays, actions: Any, rewards: Array, *, terminated: bool, info: Arrays, seed: int | None = None
    ) -> None:
        """Add an episode. One that has not `terminated` counts as truncated.

        `actions` are the env's, with a row for each step. In a dataset, `info` also has a row for the reset: NaN.
        """
        from minari.data_collector import EpisodeBuffer

        infos = {dataset_key(key): np.append(np.nan, column) for key, column in info.items()}
        if self._spaces.mask_in == "info":
            infos[MASK] = parts[MASK]
        earlier = [False] * (len(rewards) - 1)
        episode = EpisodeBuffer(
            seed=seed,
            observations=renamed(self._spaces.nest(parts), dataset_key),
            actions=renamed(actions, dataset_key),
            rewards=rewards.tolist(),
            terminations=[*earlier, terminated],
            truncations=[*earlier, not terminated],
            infos=infos or None,
        )
        self._held.append(episode)
        self._held_bytes += sum(part.nbytes for part in parts.values())
        if self._held_bytes > _HELD_BYTES or len(self._held) >= _HELD_EPISODES:
            self.flush()

    def flush(self) -> None:
        """Write the episodes that are held. Call it after the last."""
        self._storage.update_episodes(self._held)
        self._held, self._held_bytes = [], 0


def _gymnasium_spaces(spaces: Spaces) -> tuple[Any, Any]:
    leaves = [(spaces.routes[name], to_gymnasium(space)) for name, space in spaces.observation.items()]
    if spaces.mask_in == "observation":
        leaves.append(((MASK,), to_gymnasium(spaces.stored[MASK])))
    actions = [(route, to_gymnasium(part)) for route, part in spaces.action.parts or [((), spaces.action)]]
    return _branches(nest(leaves)), _branches(nest(actions))


def _branches(tree: Any) -> Any:
    if isinstance(tree, dict):
        return gymnasium.spaces.Dict([(dataset_key(key), _branches(branch)) for key, branch in tree.items()])
    return gymnasium.spaces.Tuple(map(_branches, tree)) if isinstance(tree, tuple) else tree
