"""Turns one version into the next: learn mode, with the steps that every algorithm needs around it."""

import dataclasses
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from muster.core.code import differences
from muster.core.errors import ConfigError, MusterError
from muster.core.fragment import End, Fragment
from muster.core.messages import Command, Lesson
from muster.core.outcomes import Outcomes
from muster.core.seeding import derive_seed
from muster.core.spaces import Spaces
from muster.learner import private_state
from muster.learner.device import choose_device as choose_device
from muster.policy.batch import Batch
from muster.policy.contract import LearnMode
from muster.policy.experiment import Experiment
from muster.policy.optimizer import Optimizer
from muster.policy.settings import PolicySettings
from muster.policy.snapshot import Snapshot


class Trainer:
    """A lesson's outcome depends on the state before it and on the lesson, so redoing it gives the same."""

    def __init__(self, experiment: Experiment, spaces: Spaces, device: torch.device) -> None:
        self.version = -1
        self._env_steps = 0
        self._experiment, self._spaces = experiment, spaces
        self._settings = experiment.recipe.settings
        _seed(derive_seed(experiment.settings.seed, "weights"), device)
        self._mode: LearnMode[PolicySettings]
        self._mode, _ = experiment.recipe.build("learn", spaces, device)
        has_own_optimizer = any(isinstance(value, torch.optim.Optimizer) for value in vars(self._mode).values())
        if has_own_optimizer and experiment.settings.system.learners > 1:
            raise ConfigError("system.learners: only muster.policy.Optimizer shares gradients. Use it, or 1 learner.")

    def learn(self, lesson: Lesson, fragments: list[Fragment | Outcomes]) -> tuple[int, dict[str, float]]:
        """Returns the number of gradient steps, and the metrics."""
        assert lesson.version == self.version + 1
        self.version, self._env_steps = lesson.version, lesson.env_steps
        _seed(lesson.seed, self._mode.state.device)
        if lesson.version == 0 and self._settings.init_from is not None:
            self._start_from(Path(self._settings.init_from))
        if not fragments:
            return 0, {}

        optimizers = {name: value for name, value in vars(self._mode).items() if isinstance(value, Optimizer)}
        steps_before = {name: optimizer.steps for name, optimizer in optimizers.items()}
        metrics = {name: float(value) for name, value in self._learn(fragments, lesson.command).items()}
        for name, optimizer in optimizers.items():
            if (norm := optimizer.gradient_norm()) is not None:
                metrics[f"{name.removesuffix('optimizer')}gradient_norm"] = norm
        updates = max((optimizer.steps - steps_before[name] for name, optimizer in optimizers.items()), default=0)
        return updates, {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _learn(self, fragments: list[Any], command: Command) -> Mapping[str, torch.Tensor | float]:
        """Learn with the observation statistics that the task began with, and then merge the new samples."""
        state, pacing = self._mode.state, self._experiment.recipe.pacing
        batch = Outcomes.join(fragments) if pacing.episodes else Batch(self._shape(Fragment.join(fragments)), state)
        if (normalizer := state.observation_normalizer) is None:
            return self._mode.learn(batch, command)
        is_first = not normalizer.is_fitted
        metrics = {} if is_first else self._mode.learn(batch, command)
        if isinstance(batch, Batch):
            normalizer.update({name: part[batch.rows] for name, part in batch.stored.items()})
        else:
            for statistics in batch.statistics:
                normalizer.merge(statistics)
        # The first batch only fits the statistics. A replay takes it too, as it normalizes when it samples.
        return self._mode.learn(batch, command) if is_first and pacing.is_replayed else metrics

    def snapshot(self) -> Snapshot:
        state = self._mode.state.dump()
        for component, arrays in state.items():
            for name, array in arrays.items():
                if array.dtype.kind == "f" and np.isnan(array).any():
                    raise MusterError(f"Learning version {self.version} left NaN in {component}.{name}.")
        return Snapshot(self.version, self._env_steps, self._experiment.json, self._spaces, state)

    def dump(self) -> dict[str, Any]:
        """The learner's whole state. It needs no RNG state, since each lesson has its seed."""
        counters = {"version": self.version, "env_steps": self._env_steps}
        return counters | {"shared": self._mode.state.dump()} | private_state.dump(self._mode)

    def load(self, tree: dict[str, Any]) -> None:
        self.version, self._env_steps = tree["version"], tree["env_steps"]
        self._mode.state.load(tree["shared"])
        private_state.load(self._mode, tree)

    def _start_from(self, path: Path) -> None:
        try:
            snapshot = Snapshot.read(path)
            if found := differences(_shapes(snapshot.spaces), _shapes(self._spaces)):
                listing = "; ".join(f"{key} is {change}" for key, change in found.items())
                raise MusterError(f"{path} was trained on other spaces: its {listing}.")
            self._mode.state.load(snapshot.state)
        except MusterError as error:
            raise ConfigError(f"policy.init_from: {error}") from None
        # Learn mode may have copied the shared state, as into a target network.
        self._mode = type(self._mode)(self._settings, self._mode.spaces, self._mode.state)

    def _shape(self, fragment: Fragment) -> Fragment:
        low, high = self._settings.reward_clip
        reward = fragment.reward * np.float32(self._settings.reward_scale)
        if low is not None or high is not None:
            reward = np.clip(reward, low, high)
        is_ignored = self._settings.ignore_termination & (fragment.end == End.TERMINATED)
        return dataclasses.replace(fragment, reward=reward, end=np.where(is_ignored, End.TRUNCATED, fragment.end))


def _shapes(spaces: Spaces) -> dict[str, str]:
    return {"action": str(spaces.action)} | {name: str(space) for name, space in spaces.observation.items()}


def _seed(seed: int, device: torch.device) -> None:
    (torch.default_generator.manual_seed if device.type == "cpu" else torch.manual_seed)(seed)
    np.random.seed(seed)
