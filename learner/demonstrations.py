"""Reads a Minari dataset, checks every step, and stores the steps as a collector would have."""

import hashlib
import os
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import psutil
import torch

from muster.core.config.code import differences
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import End, Fragment, concatenate
from muster.core.data.spaces import MASK, Space, Spaces, as_declared
from muster.core.system.errors import BadValue, MusterError
from muster.core.system.extras import require_extra
from muster.core.system.memory import memory_limit
from muster.learner.warm_start import describe_spaces
from muster.policy.networks.encoders import to_gymnasium
from muster.policy.observations.pipeline import Pipeline

_SLACK = 1e-5
"""The share of a Box action's range by which it may be out of bounds, for rounding."""
_CHUNK_BYTES = 2**24
"""Episodes are preprocessed side by side, in chunks of this size."""
_INDEX_BYTES = 200
"""For each step: its reward, and the links and indices that a replay makes for it."""


class _Episode(NamedTuple):
    observation: Arrays
    action: Array
    reward: Array
    end: End


def read_dataset(name: str, spaces: Spaces, pipeline: Pipeline, warn: Callable[[str], None]) -> tuple[Fragment, str]:
    """The steps, an episode to a piece, and their checksum. The observations are held in memory only once.

    The checksum is taken before preprocessing, which may round otherwise on another machine.
    """
    dataset = _open(name)
    from minari.dataset.minari_storage import is_image_space

    routes = [*spaces.routes.values(), *(route for route, _ in spaces.action.parts)]
    own_keys = {dataset_key(key): key for route in routes for key in route if isinstance(key, str)}

    def as_in_env(tree: Any) -> Any:
        return renamed(tree, lambda key: own_keys.get(key, key))

    theirs = Spaces.of(as_in_env(dataset.observation_space), as_in_env(dataset.action_space), {})
    if found := differences(describe_spaces(theirs), describe_spaces(spaces)):
        listing = "; ".join(f"{key} is {change}" for key, change in found.items())
        raise MusterError(f"it has other spaces than the env: its {listing}.")
    if dataset.storage.jpeg_encoding and any(
        is_image_space(to_gymnasium(part)) for part in theirs.observation.values()
    ):
        warn(
            f"The dataset {name} stores its images as JPEG, so they differ from those that the env shows. "
            "Record it again with minari.DataCollector(env, jpeg_encoding=False)."
        )

    rows = int(dataset.total_steps + dataset.total_episodes)
    _check_memory(rows, rows // max(1, dataset.total_episodes), spaces, pipeline.spaces)
    stored = {name: np.empty((rows, *part.shape), part.dtype) for name, part in pipeline.spaces.stored.items()}
    episodes, filled, seen = [], 0, hashlib.sha256()
    for chunk in _chunks(_checked(each, spaces, as_in_env) for each in dataset.iterate_episodes() if len(each.rewards)):
        for episode in chunk:
            for column in (*episode.observation.values(), np.int8(episode.end)):
                seen.update(np.ascontiguousarray(column).data)
            episodes.append(episode._replace(observation={}))
        filled += _preprocess(chunk, pipeline, {name: part[filled:] for name, part in stored.items()})
    if not episodes:
        raise MusterError("it holds no step.")
    length = np.array([len(episode.reward) for episode in episodes])
    steps = Fragment(
        observation={name: part[:filled] for name, part in stored.items()},
        action=np.concatenate([episode.action for episode in episodes]),
        reward=np.concatenate([episode.reward for episode in episodes]).astype(np.float32),
        record={},
        length=length,
        end=np.array([episode.end for episode in episodes], np.int8),
        stream=np.arange(len(length)),
        first_step=np.zeros_like(length),
        version=np.zeros_like(length),
        memory=np.zeros((len(length), 0), np.float32),
    )
    done = hashlib.sha256(steps.action.tobytes() + steps.reward.tobytes() + length.tobytes())
    return steps, done.hexdigest() + seen.hexdigest()


def spaces_of_dataset(name: str) -> Spaces:
    dataset = _open(name)
    if not dataset.total_episodes:
        raise MusterError("it holds no step.")
    observation, action = (renamed(space, _env_key) for space in (dataset.observation_space, dataset.action_space))
    return Spaces.of(observation, action, dataset[0].infos or {})


def _env_key(key: str) -> str:
    return {"%": "", "%2E": "."}.get(key, key.replace("%2F", "/"))


def dataset_key(key: str) -> str:
    """A Dict space's key as a dataset has it. HDF5 would take a slash, a lone dot or an empty name for a path."""
    return {"": "%", ".": "%2E"}.get(key, key.replace("/", "%2F"))


def renamed(tree: Any, rename: Callable[[str], str]) -> Any:
    """Nested dicts and tuples, or such spaces, with other keys."""
    if isinstance(tree, Mapping):
        kind: Any = type(tree)
        return kind([(rename(key), renamed(branch, rename)) for key, branch in tree.items()])
    if isinstance(tree, tuple | gymnasium.spaces.Tuple):
        return type(tree)([renamed(branch, rename) for branch in tree])
    return tree


def _open(name: str) -> Any:
    require_extra("minari", "minari", "h5py", "PIL")
    import minari
    from minari.dataset.minari_storage import MinariStorage

    path = Path(name).expanduser()
    root = os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")  # asked for this, Minari would create it
    for folder in (path / "data", path, Path(root, name, "data").expanduser()):
        if (folder / "metadata.json").is_file():
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise MusterError("it does not declare its spaces, and Minari would run the code that it names.")
            return minari.MinariDataset(folder.resolve())
    raise MusterError("there is no Minari dataset in such a folder, nor one of that id among the local ones.")


def _check_memory(rows: int, episode_rows: int, raw: Spaces, stored: Spaces) -> None:
    """Besides the stored rows, reading holds a chunk of raw episodes up to four times."""
    raw_row, row = (
        sum(part.size * np.dtype(part.dtype).itemsize for part in each.stored.values()) for each in (raw, stored)
    )
    need = rows * (row + 16 * raw.action.size + _INDEX_BYTES) + 4 * (_CHUNK_BYTES + episode_rows * raw_row)
    in_use, (limit, owner) = psutil.Process().memory_info().rss, memory_limit()
    if in_use + need > limit:
        raise MusterError(
            f"its {rows:,} observations need {need / 2**20:,.0f} MiB of memory, and the learner uses "
            f"{in_use / 2**20:,.0f} MiB already, but {owner} {limit / 2**20:,.0f} MiB. Use fewer episodes, or "
            "shrink the observations in policy.preprocess."
        )


def _chunks(episodes: Iterator[_Episode]) -> Iterator[list[_Episode]]:
    chunk, size = [], 0
    for episode in episodes:
        chunk.append(episode)
        size += sum(part.nbytes for part in episode.observation.values())
        if size >= _CHUNK_BYTES:
            yield chunk
            chunk.clear()
            size = 0
    if chunk:
        yield chunk


def _checked(episode: Any, spaces: Spaces, as_in_env: Callable[[Any], Any]) -> _Episode:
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

    columns = []
    for route, space in spaces.action.parts or [((), spaces.action)]:
        action, (low, high) = rows(reduce(getitem, route, actions), steps, space, "action"), space.bounds
        centre, radius = space.centre_and_radius if space.kind == "box" else (low, np.ones(()))
        is_outside = (action < low - _SLACK * radius) | (action > high + _SLACK * radius)
        refuse(is_outside | (action % 1 != 0) * (space.kind != "box"), f"its action is out of the bounds of {space}")
        columns.append(((np.clip(action, low, high) - centre) / np.where(radius, radius, 1)).reshape(steps, -1))
    action = np.hstack(columns).astype(np.int64 if spaces.action.kind == "discrete" else np.float32)

    if spaces.mask_in is not None:
        given = (observations if spaces.mask_in == "observation" else episode.infos or {}).get(MASK)
        if given is None:
            raise BadValue(f"episode {episode.id} has no {MASK}, and the env has. Record it with record_infos=True.")
        parts[MASK] = mask = rows(given, steps + 1, spaces.stored[MASK], MASK).astype(bool)
        places = action + np.cumsum([0, *spaces.action.choices[:-1]])
        refuse(~np.take_along_axis(mask[:-1], places, 1), f"its {MASK} rules its action out")
        mask[~spaces.has_legal_action(mask)] = True
    reward = rows(episode.rewards, steps, Space.box(()), "reward")
    is_plain = spaces.action.kind == "discrete" and not spaces.action.shape
    end = End.TERMINATED if episode.terminations[-1] else End.TRUNCATED
    return _Episode(parts, action[:, 0] if is_plain else action, reward, end)


@torch.inference_mode()
def _preprocess(episodes: list[_Episode], pipeline: Pipeline, stored: Arrays) -> int:
    """Write the episodes' observations to the first rows of `stored`. Returns how many rows that took."""
    raw = concatenate([episode.observation for episode in episodes])
    counts = np.array([len(episode.reward) + 1 for episode in episodes])
    if pipeline.is_identity:
        for name, part in raw.items():
            stored[name][: len(part)] = part
        return int(counts.sum())
    first_rows, memories = (np.cumsum(counts) - counts)[np.argsort(-counts)], None  # the longest episode first
    for step in range(counts.max()):
        rows = first_rows[: np.count_nonzero(counts > step)] + step
        before = None if memories is None else [memory[: len(rows)] for memory in memories]
        parts, memories = pipeline({name: torch.from_numpy(part[rows]) for name, part in raw.items()}, before)
        for name, processed in parts.items():
            stored[name][rows] = as_declared(processed.numpy(), stored[name].dtype, name)
    return int(counts.sum())
