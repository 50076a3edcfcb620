"""Turns one version into the next: learn mode, with the steps that every algorithm needs around it."""

import dataclasses
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from muster.core.data.fragment import End, Fragment
from muster.core.data.outcomes import Outcomes
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Command, Lesson
from muster.core.system.errors import ConfigError, NotFinite
from muster.core.system.seeding import derive_seed
from muster.learner.demonstrations import checksum, read_demonstrations
from muster.learner.goals import hindsight_of, with_goal_functions
from muster.learner.private_state import PrivateState
from muster.learner.warm_start import warm_start
from muster.policy.contract import LearnMode
from muster.policy.inspection.seeded import seeded
from muster.policy.learning.batch import Batch
from muster.policy.learning.optimizer import Optimizer
from muster.policy.replay.hindsight import ACHIEVED, DESIRED, GoalFunction, check_rewards
from muster.policy.replay.rounds import HINDSIGHT
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.settings import DemonstrationSettings, PolicySettings

Hook = Callable[[], None]
SKIPPED = "skipped_updates"
"""The metric that counts a lesson's updates whose gradient was NaN or infinite."""


class Trainer:
    """A lesson's outcome depends on the state before it and on the lesson, so redoing it gives the same."""

    def __init__(self, experiment: Experiment, spaces: Spaces, device: torch.device, group: str | None = None) -> None:
        self.version, self._group = -1, group
        self._env_steps = 0
        self._experiment, self._spaces = experiment, spaces
        self._settings = experiment.policy.settings
        self._mode: LearnMode[PolicySettings]
        self._policy = with_goal_functions(experiment.policy, experiment.settings.env, spaces)
        hindsight = hindsight_of(self._policy)
        self._goal_reward = GoalFunction(hindsight.reward, f"{HINDSIGHT}.reward") if hindsight else None
        shown = self._read_demonstrations()
        self._shown_checksum = shown and checksum(shown)
        with seeded(derive_seed(experiment.settings.seed, "weights", *filter(None, [group])), device), _no_denormals():
            self._mode, _ = self._policy.build("learn", spaces, device, demonstrations=shown and self._shape(shown))
        self._private = PrivateState(self._mode)
        has_own_optimizer = any(not isinstance(each, Optimizer) for each in self._private.optimizers().values())
        if has_own_optimizer and experiment.settings.system.learners > 1:
            raise ConfigError("system.learners: only muster.policy.Optimizer shares gradients. Use it, or 1 learner.")

    def learn(
        self, lesson: Lesson, fragments: list[Fragment | Outcomes], after_update: Hook = lambda: None
    ) -> tuple[int, dict[str, float]]:
        """Returns the number of gradient steps, and the metrics."""
        assert lesson.version == self.version + 1
        self.version, self._env_steps = lesson.version, lesson.env_steps
        with seeded(lesson.seed, self._mode.state.device), _no_denormals():
            if lesson.version == 0 and self._settings.init_from is not None:
                self._start_from(Path(self._settings.init_from))
            if lesson.version == 0 and (shown := self._mode.state.demonstrations) is not None:
                self._fit_statistics(Batch(shown, self._mode.state))
            if not fragments:
                return 0, {}
            with _watching_steps(optimizers := self._private.optimizers(), after_update) as steps:
                metrics = {name: float(value) for name, value in self._learn(fragments, lesson.command).items()}
        for path, optimizer in optimizers.items():
            if isinstance(optimizer, Optimizer):
                steps[path] = optimizer.unreported_steps
                if skipped := optimizer.skipped_steps:
                    metrics[SKIPPED] = max(skipped, metrics.get(SKIPPED, 0))
                if (norm := optimizer.gradient_norm()) is not None:
                    metrics[f"{_metric_prefix(path)}gradient_norm"] = norm
        if self.version.bit_count() == 1:  # soon, and then ever more rarely, in place of at the first checkpoint
            self._private.check()
            self._mode.state.check_unchanged()
        updates = max(steps.values(), default=0)
        return updates, {name: value for name, value in metrics.items() if math.isfinite(value)}

    def _learn(self, fragments: list[Any], command: Command) -> Mapping[str, torch.Tensor | float]:
        """Learn with the observation statistics that the task began with, and then merge the new samples."""
        state, pacing = self._mode.state, self._experiment.policy.pacing
        joined = pacing.unit.data.join(fragments)
        if self._goal_reward is not None and isinstance(joined, Fragment):
            check_rewards(self._goal_reward, joined)
        batch = Batch(self._shape(joined), state) if isinstance(joined, Fragment) else joined
        if (normalizer := state.observation_normalizer) is None or pacing.is_offline:
            return self._mode.learn(batch, command)
        is_first = not normalizer.is_fitted
        metrics = {} if is_first else self._mode.learn(batch, command)
        if isinstance(batch, Batch):
            self._fit_statistics(batch)
        else:
            for statistics in batch.statistics:
                normalizer.merge(statistics)
        # The first batch only fits the statistics. A replay takes it too, as it normalizes when it samples.
        return self._mode.learn(batch, command) if is_first and pacing.is_replayed else metrics

    def _fit_statistics(self, batch: Batch) -> None:
        """In hindsight any achieved goal may be a desired one, so both get the statistics of both."""
        if (normalizer := self._mode.state.observation_normalizer) is not None:
            parts = {name: part[batch.rows] for name, part in batch.stored.items()}
            if self._goal_reward is not None:
                parts[ACHIEVED] = parts[DESIRED] = torch.cat([parts[ACHIEVED], parts[DESIRED]])
            normalizer.update(parts)

    def _read_demonstrations(self) -> Fragment | None:
        if not isinstance(settings := self._settings, DemonstrationSettings) or settings.demonstrations is None:
            return None
        if self._group is not None:
            raise ConfigError("policy.demonstrations is for an env of one agent, as Minari's datasets are.")
        return read_demonstrations(settings.demonstrations, self._policy, self._spaces)

    def snapshot(self) -> Snapshot:
        state = self._mode.state.dump()
        for component, arrays in state.items():
            for name, array in arrays.items():
                if array.dtype.kind == "f" and np.isnan(array).any():
                    raise NotFinite(f"Learning version {self.version} left NaN in {component}.{name}.")
        return Snapshot(self.version, self._env_steps, self._experiment.json, self._spaces, state)

    def dump(self) -> dict[str, Any]:
        """The learner's whole state. It needs no RNG state, since each lesson has its seed."""
        counters = {"version": self.version, "env_steps": self._env_steps, "demonstrations": self._shown_checksum}
        return counters | {"shared": self._mode.state.dump()} | self._private.dump()

    def load(self, tree: dict[str, Any]) -> None:
        self.version, self._env_steps = tree["version"], tree["env_steps"]
        if tree.get("demonstrations") != self._shown_checksum:
            raise ConfigError("policy.demonstrations: these are not the ones that the run began with. Put those back.")
        self._mode.state.load(tree["shared"])
        self._private.load(tree)

    def _start_from(self, path: Path) -> None:
        warm_start(self._mode.state, path, self._experiment, self._spaces, self._group)
        # Learn mode may have copied the shared state, as into a target network.
        self._mode = type(self._mode)(self._policy.settings, self._mode.spaces, self._mode.state)
        self._private = PrivateState(self._mode)

    def _shape(self, fragment: Fragment) -> Fragment:
        reward = self._settings.shaped(fragment.reward)
        end = fragment.end
        if self._settings.ignore_termination:
            end = np.where(end == End.TERMINATED, End.TRUNCATED, end)
        return dataclasses.replace(fragment, reward=reward, end=end)


@contextmanager
def _watching_steps(optimizers: Mapping[str, Any], after_update: Hook) -> Iterator[Counter[str]]:
    """It counts those of torch's own optimizers, by path. Ours count theirs."""
    steps: Counter[str] = Counter()

    def count(path: str, *_: object) -> None:
        steps[path] += 1
        after_update()

    with ExitStack() as hooks:
        for path, optimizer in optimizers.items():
            if isinstance(optimizer, Optimizer):
                optimizer.after_step = after_update
            else:
                hooks.enter_context(optimizer.register_step_post_hook(partial(count, path)))
        yield steps


@contextmanager
def _no_denormals() -> Iterator[None]:
    """Adam's moments for a dead ReLU decay into such numbers, on which an Intel CPU takes 17 times as long.

    The setting is this thread's own. torch's threads inherit it as they start, which may be while a network is built.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _metric_prefix(path: str) -> str:
    """`actor_optimizer` and `optimizers["actor"]` both give `actor_`."""
    if path.isidentifier():
        return path.removesuffix("optimizer")
    words = (re.sub(r"_?optimizers?$", "", word) for word in re.findall(r"\w+", path))
    return "".join(f"{word}_" for word in words if word)
