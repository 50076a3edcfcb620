"""Reads the steps of an earlier run or of a Minari dataset, and stores them as this run's collectors would have."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import torch

from muster.core.config.code import differences
from muster.core.data.actions import EnvActions
from muster.core.data.agents import matches
from muster.core.data.archive import Arrays
from muster.core.data.episodes import Episode, KeptEpisodes
from muster.core.data.fragment import End, Fragment, concatenate, joined_info
from muster.core.data.spaces import MASK, UNNAMED, Spaces, as_declared
from muster.core.system.errors import MusterError
from muster.core.system.memory import memory_limit
from muster.learner.minari_reader import Dataset, find_dataset, policy_actions
from muster.learner.warm_start import describe_spaces, listed, other_preprocessing
from muster.policy.observations.pipeline import Pipeline
from muster.policy.runtime.experiment import Experiment

_CHUNK_BYTES = 2**24
"""The size of a chunk of episodes that are preprocessed side by side."""
_INDEX_BYTES = 200
"""Bytes for each step's reward, and for the links and indices that a replay makes for it."""
_ENV_KEYS = ("id", "factory", "kwargs", "wrappers", "controls")


def spaces_of_source(name: str) -> Spaces:
    """Return the spaces of the env that gave the steps, without the state that only a central critic saw."""
    if (folder := find_dataset(name)) is not None:
        return Dataset(folder).spaces
    spaces = _open_run(name).index.spaces
    groups = {
        key: group.model_copy(update={"spaces": group.spaces.model_copy(update={"state": None})})
        for key, group in spaces.groups.items()
    }
    return spaces.model_copy(update={"groups": groups})


def _open_run(name: str) -> KeptEpisodes:
    path = Path(name).expanduser()
    if path.suffix == ".safetensors":
        raise MusterError("a policy's file has no steps. Give the run's folder.")
    if not path.is_dir():
        raise MusterError("there is no run folder and no Minari dataset of that path, nor a local one of that id.")
    return KeptEpisodes(path)


class Source:
    """One group's steps in a run folder or a dataset. Opening it refuses steps that this run would misread."""

    def __init__(
        self, name: str, experiment: Experiment, spaces: Spaces, group: str, warn: Callable[[str], None]
    ) -> None:
        self._name, self._experiment, self._spaces, self._warn = name, experiment, spaces, warn
        self._pipeline = Pipeline(experiment.policy.settings.preprocess, spaces)
        self._is_stored = self._pipeline.is_identity
        """Whether the observations need no more preprocessing."""
        self._seen = hashlib.sha256()
        if (folder := find_dataset(name)) is not None:
            self._episodes = self._read_dataset(Dataset(folder, spaces))
        else:
            kept = _open_run(name)
            folder, self._episodes = kept.folder, self._read_run(kept, group)
        self.folder = folder.resolve()

    def chunks(self) -> Iterator[Fragment]:
        """Yield the steps in chunks, an episode to a piece. No piece is cut, so no other steps are joined to one."""
        chunk, size, is_empty = [], 0, True
        for episode in self._episodes:
            chunk.append(episode)
            size += sum(part.nbytes for part in episode.observation.values()) + _INDEX_BYTES * len(episode.reward)
            is_empty = False
            if size >= _CHUNK_BYTES:
                yield self._fragment(chunk)
                chunk, size = [], 0
        if is_empty:
            raise MusterError("it holds no step.")
        if chunk:
            yield self._fragment(chunk)

    def whole(self) -> tuple[Fragment, str]:
        """Return all the steps, with their observations in memory only once, and their checksum.

        The checksum is taken before preprocessing, which may round otherwise on another machine.
        """
        self.check_memory(has_whole_stacks=True)
        stored = {name: np.empty((0, *part.shape), part.dtype) for name, part in self._pipeline.spaces.stored.items()}
        others, count = [], 0
        for chunk in self.chunks():
            for name, part in stored.items():
                rows = len(part)
                part.resize((rows + chunk.steps + len(chunk.length), *part.shape[1:]), refcheck=False)
                part[rows:] = chunk.observation.pop(name)
            others.append(replace(chunk, stream=chunk.stream + count))
            count += len(chunk.length)
        steps = replace(Fragment.join(others), observation=stored)
        done = hashlib.sha256(steps.action.tobytes() + steps.reward.tobytes() + steps.length.tobytes())
        return steps, done.hexdigest() + self._seen.hexdigest()

    def check_memory(self, *, has_whole_stacks: bool) -> None:
        """Refuse steps that would not fit in memory, with a chunk of raw episodes that is held up to four times."""
        parts = self._pipeline.spaces.stored.values()
        row = sum(part.nbytes // (1 if has_whole_stacks else part.frames) for part in parts)
        episode_bytes = self._episode_rows * sum(part.nbytes for part in self._spaces.stored.values())
        need = self._rows * (row + 16 * self._spaces.action.size + _INDEX_BYTES) + 4 * (_CHUNK_BYTES + episode_bytes)
        in_use, (limit, owner) = psutil.Process().memory_info().rss, memory_limit()
        if in_use + need > limit:
            raise MusterError(
                f"its {self._rows:,} observations need {need / 2**20:,.0f} MiB of memory, and the learner uses "
                f"{in_use / 2**20:,.0f} MiB already, but {owner} {limit / 2**20:,.0f} MiB. Use fewer episodes, or "
                "shrink the observations in policy.preprocess."
            )

    def _read_dataset(self, dataset: Dataset) -> Iterator[Episode]:
        self._check_spaces(dataset.spaces)
        if dataset.is_lossy:
            self._warn(
                f"The dataset {self._name} stores its images as JPEG, so they differ from those that the env shows. "
                "Record it again with minari.DataCollector(env, jpeg_encoding=False)."
            )
        self._rows, self._episode_rows = dataset.steps + dataset.count, dataset.steps // dataset.count + 1
        return dataset.episodes(self._spaces, self._experiment.settings.env.info_keys)

    def _read_run(self, kept: KeptEpisodes, group: str) -> Iterator[Episode]:
        """Check the run's spaces, and return the episodes of the group of this name, or of its only agent."""
        index = kept.index
        group = group if index.spaces.groups else UNNAMED
        if group not in index.spaces.by_group:
            ours = f"the group {group!r}" if group else "one agent"
            raise MusterError(f"its steps are of the groups {', '.join(index.spaces.groups)}, and this env has {ours}.")
        theirs = index.spaces.by_group[group]
        patterns = self._experiment.policy.settings.groups.get(group)
        if patterns and not any(matches(agent, pattern) for agent in theirs.agents for pattern in patterns):
            raise MusterError(f"its group {group} is of other agents than this run's: {', '.join(theirs.agents)}.")
        self._check_spaces(theirs.spaces)
        if (theirs.spaces.mask_in is None) != (self._spaces.mask_in is None):
            raise MusterError(f"it has other spaces than the env: only one of the two has an {MASK}.")
        if index.preprocess:
            steps = [step for step in self._experiment.policy.settings.preprocess if step.type != "normalize"]
            if found := other_preprocessing(index.preprocess, steps, theirs.spaces, self._spaces):
                raise MusterError(
                    f"its observations were stored after other preprocessing than this config's: its {listed(found)}. "
                    "Use its values. Only normalize may differ."
                )
            self._is_stored = True
        self._rows = index.env_steps * (1 if index.spaces.takes_turns else len(theirs.agents))
        self._episode_rows = 0
        return self._run_episodes(kept, group)

    def _run_episodes(self, kept: KeptEpisodes, group: str) -> Iterator[Episode]:
        """Yield the episodes, with actions clipped and rounded. One that breaks off counts as truncated."""
        if not self._experiment.settings.env.is_missing:
            envs = [{key: env.get(key) for key in _ENV_KEYS} for env in (kept.index.env, self._experiment.json["env"])]
            if found := differences(envs[0], envs[1], "env"):
                self._warn(f"The steps of {self._name} are from another env than this run's: its {listed(found)}.")
        space, keys = self._spaces.action, self._experiment.settings.env.info_keys
        to_env = EnvActions(space)
        for episode in kept:
            if episode.group == group:
                yield episode._replace(
                    action=policy_actions(to_env.in_rows(episode.action), space),
                    info={key: column for key, column in episode.info.items() if key in keys},
                    end=End.TRUNCATED if episode.end == End.CUT else episode.end,
                )
        if kept.damage:
            self._warn(kept.damage)

    def _check_spaces(self, theirs: Spaces) -> None:
        if found := differences(describe_spaces(theirs), describe_spaces(self._spaces)):
            raise MusterError(f"it has other spaces than the env: its {listed(found)}.")

    def _fragment(self, episodes: list[Episode]) -> Fragment:
        for episode in episodes:
            for column in (*episode.observation.values(), np.int8(episode.end)):
                self._seen.update(np.ascontiguousarray(column).data)
        length = np.array([len(episode.reward) for episode in episodes])
        observation = concatenate([episode.observation for episode in episodes])
        steps = Fragment(
            observation=observation,
            action=np.concatenate([episode.action for episode in episodes]),
            reward=np.concatenate([episode.reward for episode in episodes]).astype(np.float32),
            record={},
            length=length,
            end=np.array([episode.end for episode in episodes], np.int8),
            stream=np.arange(len(length)),
            first_step=np.zeros_like(length),
            version=np.zeros_like(length),
            memory=np.zeros((len(length), 0), np.float32),
            info=joined_info([(episode.info, len(episode.reward)) for episode in episodes]),
        )
        episodes.clear()  # which frees their observations
        return steps if self._is_stored else replace(steps, observation=_preprocessed(steps, self._pipeline))


@torch.inference_mode()
def _preprocessed(episodes: Fragment, pipeline: Pipeline) -> Arrays:
    counts = episodes.length + 1
    stored = {name: np.empty((counts.sum(), *part.shape), part.dtype) for name, part in pipeline.spaces.stored.items()}
    first_rows, memories = episodes.first_rows[np.argsort(-counts)], None  # the longest episode first
    for step in range(counts.max()):
        rows = first_rows[: np.count_nonzero(counts > step)] + step
        before = None if memories is None else [memory[: len(rows)] for memory in memories]
        raw = {name: torch.from_numpy(part[rows]) for name, part in episodes.observation.items()}
        parts, memories = pipeline(raw, before)
        for name, processed in parts.items():
            stored[name][rows] = as_declared(processed.numpy(), stored[name].dtype, name)
    return stored
