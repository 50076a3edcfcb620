"""Reads `policy.demonstrations`, checks every step, and stores them as a collector would have."""

import hashlib
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from muster.core.config.code import differences
from muster.core.data.archive import Array, Arrays
from muster.core.data.fragment import End, Fragment, concatenate
from muster.core.data.spaces import MASK, Space, Spaces, as_declared
from muster.core.system.errors import BadValue, ConfigError, MusterError
from muster.core.system.extras import require_extra
from muster.learner.warm_start import describe_spaces
from muster.policy.runtime.actor import Actor
from muster.policy.runtime.configured import ConfiguredPolicy

_SLACK = 1e-5
"""Of a Box action's range, for rounding."""


class _Episode(NamedTuple):
    observation: Arrays
    action: Array
    reward: Array
    end: End


def read_demonstrations(name: str, policy: ConfiguredPolicy, spaces: Spaces) -> Fragment:
    """An episode to a piece."""
    require_extra("minari", "minari", "h5py", "PIL")
    try:
        dataset = _open(name)
        theirs = Spaces.of(dataset.observation_space, dataset.action_space, {})
        if found := differences(describe_spaces(theirs), describe_spaces(spaces)):
            listing = "; ".join(f"{key} is {change}" for key, change in found.items())
            raise MusterError(f"it has other spaces than the env: its {listing}.")
        episodes = [_checked(episode, spaces) for episode in dataset.iterate_episodes() if len(episode.rewards)]
        if not episodes:
            raise MusterError("it holds no step.")
    except (MusterError, OSError, ValueError, KeyError, AssertionError) as error:
        raise ConfigError(f"policy.demonstrations, {name}: {error}") from None
    length = np.array([len(episode.reward) for episode in episodes])
    return Fragment(
        observation=_preprocessed(concatenate([episode.observation for episode in episodes]), length, policy, spaces),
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


def checksum(demonstrations: Fragment) -> str:
    """Of what no preprocessing has touched, since that may round otherwise on another machine."""
    columns = (demonstrations.action, demonstrations.reward, demonstrations.length)
    return hashlib.sha256(b"".join(column.tobytes() for column in columns)).hexdigest()


def _open(name: str) -> Any:
    import minari
    from minari.dataset.minari_storage import MinariStorage

    path = Path(name).expanduser()
    for folder in (path / "data", path, Path(minari.storage.get_dataset_path(name), "data")):
        if (folder / "metadata.json").is_file():
            if not {"observation_space", "action_space"} <= MinariStorage.read_raw_metadata(folder).keys():
                raise MusterError("it does not declare its spaces, and Minari would run the code that it names.")
            return minari.MinariDataset(folder.resolve())
    raise MusterError("there is no Minari dataset in such a folder, nor one of that id among the local ones.")


def _checked(episode: Any, spaces: Spaces) -> _Episode:
    def refuse(is_bad: Array, problem: str) -> None:
        if is_bad.any():
            raise BadValue(f"episode {episode.id}, step {np.argwhere(is_bad)[0][0]}: {problem}.")

    def rows(value: Any, count: int, space: Space, what: str) -> Array:
        if np.size(value) != count * space.size:
            raise BadValue(f"episode {episode.id}: its {what} has the shape {np.shape(value)}, not {count} of {space}.")
        array = np.reshape(value, (count, *space.shape))
        refuse(~np.isfinite(array), f"its {what} is NaN or infinite")
        return array

    steps, parts = len(episode.rewards), {}
    for name, space in spaces.observation.items():
        part = rows(reduce(getitem, spaces.routes[name], episode.observations), steps + 1, space, repr(name))
        if space.kind != "box":
            refuse((part < space.bounds[0]) | (part > space.bounds[1]), f"its {name!r} is outside {space}")
        parts[name] = as_declared(part, np.dtype(space.dtype), name)

    columns = []
    for route, space in spaces.action.parts or [((), spaces.action)]:
        action, (low, high) = rows(reduce(getitem, route, episode.actions), steps, space, "action"), space.bounds
        centre, radius = space.centre_and_radius if space.kind == "box" else (low, np.ones(()))
        is_outside = (action < low - _SLACK * radius) | (action > high + _SLACK * radius)
        refuse(is_outside | (action % 1 != 0) * (space.kind != "box"), f"its action is out of the bounds of {space}")
        columns.append(((np.clip(action, low, high) - centre) / np.where(radius, radius, 1)).reshape(steps, -1))
    action = np.hstack(columns).astype(np.int64 if spaces.action.kind == "discrete" else np.float32)

    if spaces.mask_in is not None:
        if (
            given := (episode.observations if spaces.mask_in == "observation" else episode.infos or {}).get(MASK)
        ) is None:
            raise BadValue(f"episode {episode.id} has no {MASK}, and the env has. Record it with record_infos=True.")
        parts[MASK] = mask = rows(given, steps + 1, spaces.stored[MASK], MASK).astype(bool)
        places = action + np.cumsum([0, *spaces.action.choices[:-1]])
        refuse(~np.take_along_axis(mask[:-1], places, 1), f"its {MASK} rules its action out")
        mask[~spaces.has_legal_action(mask)] = True
    reward = rows(episode.rewards, steps, Space.box(()), "reward")
    is_plain = spaces.action.kind == "discrete" and not spaces.action.shape
    return _Episode(
        parts,
        action[:, 0] if is_plain else action,
        reward,
        End.TERMINATED if episode.terminations[-1] else End.TRUNCATED,
    )


def _preprocessed(raw: Arrays, length: Array, policy: ConfiguredPolicy, spaces: Spaces) -> Arrays:
    """All episodes side by side, a step at a time."""
    actor, first_rows = Actor(policy, "collect", spaces, len(length)), np.cumsum(length + 1) - length - 1
    stored: Arrays = {}
    for step in range(length.max() + 1):
        rows = first_rows[episodes := np.flatnonzero(length >= step)] + step
        for name, part in actor.observe(
            episodes, {name: part[rows] for name, part in raw.items()}, first=not step
        ).items():
            if not step:
                stored[name] = np.zeros((length.sum() + len(length), *part.shape[1:]), part.dtype)
            stored[name][rows] = part
    return stored
