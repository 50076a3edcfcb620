"""Reads the episodes of a Minari dataset, and checks every step."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.core.data.archive import Array, Arrays
from muster.core.data.episodes import Episode
from muster.core.data.fragment import End
from muster.core.data.spaces import MASK, UNNAMED, Space, Spaces, as_declared
from muster.core.system.errors import BadValue, MusterError
from muster.core.system.extras import require_extra
from muster.policy.networks.encoders import to_gymnasium

PREPROCESS = "muster_preprocess"
"""The metadata of an exported dataset whose observations were preprocessed."""
_SLACK = 1e-5
"""The share of a Box action's range by which it may be out of bounds, for rounding."""


def find_dataset(name: str) -> Path | None:
    """Return the data folder of the dataset with this path or id."""
    path = Path(name).expanduser()
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")  # asked for this, Minari would create it
    folders = (path / "data", path, Path(root, name, "data").expanduser())
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


class Dataset:
    def __init__(self, folder: Path, env: Spaces | None = None) -> None:
        """Open the dataset. The spaces of the `env`, if there is one, say how its keys are spelt."""
        require_extra("minari", "minari", "h5py", "PIL")
        import minari
        from minari.dataset.minari_storage import MinariStorage, is_image_space

        metadata = MinariStorage.read_raw_metadata(folder)
        if preprocess := metadata.get(PREPROCESS):
            raise MusterError(
                f"its observations have been through policy.preprocess={preprocess}, so they are not the env's. "
                "Give the folder of the run that it was exported from."
            )
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise MusterError("it does not declare its spaces, and Minari would run the code that it names.")
        self._dataset: Any = minari.MinariDataset(folder.resolve())
        self.steps, self.count = int(self._dataset.total_steps), int(self._dataset.total_episodes)
        if not self.count:
            raise MusterError("it holds no step.")
        routes = [*env.routes.values(), *(route for route, _ in env.action.parts)] if env else []
        self._own_keys = {dataset_key(key): key for route in routes for key in route if isinstance(key, str)}
        observation, action = map(self._as_in_env, (self._dataset.observation_space, self._dataset.action_space))
        if env:
            keys = [key for route, _ in env.action.parts for key in route]
            action = _sorted(action, lambda key: keys.index(key) if key in keys else -1)
        else:
            action = _sorted(action, lambda key: str(metadata["action_space"]).find(json.dumps(dataset_key(key))))
        self.spaces = Spaces.of(observation, action, {} if env else self._dataset[0].infos or {})
        has_images = any(is_image_space(to_gymnasium(part)) for part in self.spaces.observation.values())
        self.is_lossy = has_images and bool(self._dataset.storage.jpeg_encoding)

    def episodes(self, spaces: Spaces, info_keys: list[str]) -> Iterator[Episode]:
        for episode in self._dataset.iterate_episodes():
            if len(episode.rewards):
                yield _checked(episode, spaces, self._as_in_env)._replace(info=_info(episode, info_keys))

    def _as_in_env(self, tree: Any) -> Any:
        return renamed(tree, lambda key: self._own_keys.get(key, _env_key(key)))


def policy_actions(actions: Any, space: Space) -> Array:
    """Convert an env's [steps, ...] actions, in its own dicts and tuples, to a policy's. Undoes `EnvActions`."""
    columns = []
    for route, part in space.parts or [((), space)]:
        action, (low, high) = np.reshape(reduce(getitem, route, actions), (-1, *part.shape)), part.bounds
        centre, radius = part.centre_and_radius if part.kind == "box" else (low, np.ones(()))
        columns.append(((np.clip(action, low, high) - centre) / np.where(radius, radius, 1)).reshape(-1, part.size))
    action = np.hstack(columns).astype(np.int64 if space.kind == "discrete" else np.float32)
    return action[:, 0] if space.kind == "discrete" and not space.shape else action


def _sorted(space: Any, rank: Callable[[str], int]) -> Any:
    """Return the space with the keys of each Dict sorted by `rank`. Minari loses the order that a policy needs."""
    if isinstance(space, gymnasium.spaces.Dict):
        return gymnasium.spaces.Dict([(key, _sorted(space[key], rank)) for key in sorted(space.spaces, key=rank)])
    if isinstance(space, gymnasium.spaces.Tuple):
        return gymnasium.spaces.Tuple([_sorted(part, rank) for part in space])
    return space


def _env_key(key: str) -> str:
    return {"%": "", "%2E": "."}.get(key, key.replace("%2F", "/"))


def dataset_key(key: str) -> str:
    """Escape a Dict space's key for a dataset. HDF5 would take a slash, a lone dot or an empty name for a path."""
    return {"": "%", ".": "%2E"}.get(key, key.replace("/", "%2F"))


def renamed(tree: Any, rename: Callable[[str], str]) -> Any:
    """Return nested dicts and tuples, or such spaces, with each key renamed."""
    if isinstance(tree, Mapping):
        kind: Any = type(tree)
        return kind([(rename(key), renamed(branch, rename)) for key, branch in tree.items()])
    if isinstance(tree, tuple | gymnasium.spaces.Tuple):
        return type(tree)([renamed(branch, rename) for branch in tree])
    return tree


def _info(episode: Any, keys: list[str]) -> Arrays:
    """Return a column for each of the info keys that the episode has. Minari's first row is of the reset."""
    found, infos, steps = {}, episode.infos or {}, len(episode.rewards)
    for key in keys:
        route = [dataset_key(key)] if dataset_key(key) in infos else key.split(".")
        with suppress(LookupError, TypeError, ValueError):
            found[key] = np.asarray(reduce(getitem, route, infos), np.float64)[-steps:].reshape(steps)
    return found


def _checked(episode: Any, spaces: Spaces, as_in_env: Callable[[Any], Any]) -> Episode:
    def refuse(is_bad: Array, problem: str) -> None:
        if is_bad.any():
            raise BadValue(f"episode {episode.id}, step {np.argwhere(is_bad)[0][0]}: {problem}.")

    def rows(value: Any, count: int, space: Space, what: str) -> Array:
        if np.size(value) != count * space.size:
            raise BadValue(f"episode {episode.id}: its {what} has the shape {np.shape(value)}, not {count} of {space}.")
        array = np.reshape(value, (count, *space.shape))
        if array.dtype.kind == "f":
            refuse(~np.isfinite(array), f"its {what} is NaN or infinite")
        return array

    steps, parts = len(episode.rewards), {}
    observations, actions = as_in_env(episode.observations), as_in_env(episode.actions)
    for name, space in spaces.observation.items():
        part = rows(reduce(getitem, spaces.routes[name], observations), steps + 1, space, repr(name))
        if space.kind != "box":
            refuse((part < space.bounds[0]) | (part > space.bounds[1]), f"its {name!r} is outside {space}")
        parts[name] = as_declared(part, np.dtype(space.dtype), name)

    for route, space in spaces.action.parts or [((), spaces.action)]:
        action, (low, high) = rows(reduce(getitem, route, actions), steps, space, "action"), space.bounds
        slack = _SLACK * (space.centre_and_radius[1] if space.kind == "box" else 1)
        is_outside = (action < low - slack) | (action > high + slack)
        refuse(is_outside | (action % 1 != 0) & (space.kind != "box"), f"its action is out of the bounds of {space}")
    action = policy_actions(actions, spaces.action)

    if spaces.mask_in is not None:
        given = (observations if spaces.mask_in == "observation" else episode.infos or {}).get(MASK)
        if given is None:
            raise BadValue(f"episode {episode.id} has no {MASK}, and the env has. Record it with record_infos=True.")
        parts[MASK] = mask = rows(given, steps + 1, spaces.stored[MASK], MASK).astype(bool)
        places = action.reshape(steps, -1) + np.cumsum([0, *spaces.action.choices[:-1]])
        refuse(~np.take_along_axis(mask[:-1], places, 1), f"its {MASK} rules its action out")
        mask[~spaces.has_legal_action(mask)] = True
    reward = rows(episode.rewards, steps, Space.box(()), "reward")
    end = End.TERMINATED if episode.terminations[-1] else End.TRUNCATED
    return Episode(UNNAMED, parts, action, reward, {}, end, has_start=True, version=0)
