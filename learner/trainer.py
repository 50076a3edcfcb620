"""Turns one version into the next: a learn mode for each group of agents, with what every algorithm needs around it."""

import math
import re
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from muster.core.config.combinations import Unfit
from muster.core.data.agents import GroupFragments, part_name
from muster.core.data.fragment import Fragment
from muster.core.data.spaces import UNNAMED, Spaces
from muster.core.protocol.messages import Command, Lesson
from muster.core.protocol.pacing import Counters
from muster.core.system.errors import NotFinite
from muster.core.system.seeding import derive_seed
from muster.learner.as_collected import as_collected
from muster.learner.context import RunContext
from muster.learner.private_state import PrivateState
from muster.learner.warm_start import warm_start
from muster.policy.contract import LearnMode
from muster.policy.inspection.seeded import seed_all, seeded
from muster.policy.learning.batch import PART_BYTES, Batch
from muster.policy.learning.optimizer import Optimizer
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.footprint import check_learner
from muster.policy.runtime.snapshot import Snapshot
from muster.policy.settings import EXPERIENCE
from muster.policy.tensors import on_device

SKIPPED = "skipped_updates"
"""The metric that counts a lesson's updates whose gradient was NaN or infinite."""


class Trainer:
    """Learns lessons. The result depends only on the state before and on the lesson, so a redo gives the same."""

    def __init__(
        self, experiment: Experiment, spaces: Spaces, device: torch.device, warn: Callable[[str], None] = print
    ) -> None:
        self.version, self._env_steps = -1, 0
        self.prior_steps = 0
        """The env steps in `policy.experience`. Only the learner that made version 0 knows them."""
        self.modes: dict[str, LearnMode[Any]] = {}
        self._experiment, self._spaces, self._device = experiment, spaces, device
        self._groups = {name: group.spaces for name, group in spaces.by_group.items()}
        self._contexts = {group: RunContext(experiment, own, group, warn) for group, own in self._groups.items()}
        self._private: dict[str, PrivateState] = {}
        check_learner(experiment.policy.settings, experiment.policy.pacing, spaces)
        for group, context in self._contexts.items():
            weakref.finalize(self, context.resources.close)
            labels = ["weights", group] if group else ["weights"]
            seed = derive_seed(experiment.settings.seed, *labels)
            with seeded(seed, device), _no_denormals():
                self._adopt(group, experiment.policy.build("learn", self._groups[group], device, context=context)[0])
            if context.datasets:  # which are in memory now
                check_learner(experiment.policy.settings, experiment.policy.pacing, spaces)

    def read_fragment(self, data: bytes, name: str) -> GroupFragments:
        kind = self._experiment.policy.pacing.unit.data
        return GroupFragments.from_bytes(data, name, kind, has_groups=bool(self._spaces.groups))

    def learn(self, lesson: Lesson, fragments: list[GroupFragments]) -> tuple[int, dict[str, float]]:
        """Learn a lesson. Return the most updates of any group, and the metrics: `NAME/GROUP` if there are several."""
        assert lesson.version == self.version + 1
        self.version, self._env_steps = lesson.version, lesson.env_steps
        updates = 0
        metrics: dict[str, float] = {}
        for group in self._groups:
            own = [each.groups[group] for each in fragments if group in each.groups]
            seed_all(derive_seed(lesson.seed, group) if group else lesson.seed, self._device)
            with _no_denormals():
                if lesson.version == 0:
                    self._start(group)
                if not (own or lesson.has_no_batch):
                    continue
                self._contexts[group].updates_left = lesson.updates_left
                self._contexts[group].prices = lesson.prices
                count, found = self._learn_and_count(group, own, lesson.command)
            suffix = f"/{group}" if len(self._groups) > 1 else ""
            metrics |= {name + suffix: value for name, value in found.items() if math.isfinite(value)}
            updates = max(updates, count)
        return updates, metrics

    def snapshot(self) -> Snapshot:
        state = {
            part_name(group, component) if group else component: arrays
            for group, mode in self.modes.items()
            for component, arrays in mode.state.dump().items()
        }
        for component, arrays in state.items():
            for name, array in arrays.items():
                if array.dtype.kind == "f" and np.isnan(array).any():
                    raise NotFinite(f"Learning version {self.version} left NaN in {component}.{name}.")
        return Snapshot(self.version, self._env_steps, self._experiment.json, self._spaces, state)

    def for_collect_mode(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot without the components that collect mode does not read."""
        unread = {
            part_name(group, component) if group else component
            for group, mode in self.modes.items()
            for component in mode.state.unread_in_collecting
        }
        return replace(snapshot, state={name: arrays for name, arrays in snapshot.state.items() if name not in unread})

    def dump(self) -> dict[str, Any]:
        """Return the learner's whole state. It needs no RNG state, since each lesson has its seed."""
        groups = {
            group: self._contexts[group].dump() | {"shared": mode.state.dump()} | self._private[group].dump()
            for group, mode in self.modes.items()
        }
        whole = {"version": self.version, "env_steps": self._env_steps, "settings": self._experiment.json["policy"]}
        return whole | groups.get(UNNAMED, {"groups": groups})

    def load(self, tree: dict[str, Any]) -> None:
        self.version, self._env_steps = tree["version"], tree["env_steps"]
        changed = list(_changed_numbers(tree.get("settings"), self._experiment.json["policy"]))
        for group, mode in self.modes.items():
            built = dict(vars(mode))
            own = tree["groups"][group] if group else tree
            self._contexts[group].check_same(own)
            mode.state.load(own["shared"])
            self._private[group].load(own)
            for name, value in built.items():  # an attribute that is a copy of a setting follows a change of that
                stored = getattr(mode, name, None)
                if _is_number(value) and _is_number(stored) and (stored, value) in changed:
                    setattr(mode, name, value)

    def _adopt(self, group: str, mode: LearnMode[Any]) -> None:
        self.modes[group], self._private[group] = mode, PrivateState(mode)
        has_own_optimizer = any(not isinstance(each, Optimizer) for each in self._private[group].optimizers().values())
        Unfit.OWN_OPTIMIZER_LEARNERS.refuse_if(has_own_optimizer and self._experiment.settings.system.learners > 1)

    def _start(self, group: str) -> None:
        """Make version 0: load `policy.init_from` and `policy.experience`, and fit the statistics to stored steps."""
        mode, context = self.modes[group], self._contexts[group]
        if mode.settings.init_from is not None:
            warm_start(mode.state, self._experiment, self._groups[group])
            context.checks.clear()
            context.replays.clear()
            self._adopt(group, type(mode)(mode.settings, mode.spaces, mode.state))  # its targets copy the new weights
        for dataset in context.datasets.values():
            self._count_observations(mode, dataset)
        if EXPERIENCE in mode.settings.sources:
            self._fill_replays(group)

    def _fill_replays(self, group: str) -> None:
        mode, policy = self.modes[group], self._experiment.policy
        collect = policy.declaration.collect(mode.settings, mode.spaces, mode.state)
        command = policy.command(Counters(env_steps=0, version=0))

        def prepare(episodes: Fragment) -> Fragment:
            self._count_observations(mode, episodes)
            return as_collected(episodes, collect, command)

        steps = self._contexts[group].fill_replays(prepare)
        if self._spaces.takes_turns:
            self.prior_steps += steps
        else:
            self.prior_steps = max(self.prior_steps, steps // len(self._spaces.by_group[group].agents))

    def _count_observations(self, mode: LearnMode[Any], steps: Fragment) -> None:
        """Merge the steps' observations into the statistics, in parts, so that there is never a whole copy."""
        parts = steps.observation
        count = min(steps.steps, 1 + sum(part.nbytes for part in parts.values()) // PART_BYTES)
        for rows in np.array_split(steps.rows, count):
            mode.state.update_statistics({name: on_device(parts[name][rows], self._device) for name in parts})

    def _learn_and_count(self, group: str, fragments: list[Any], command: Command) -> tuple[int, dict[str, float]]:
        optimizers = self._private[group].optimizers()
        with _counting_steps(optimizers) as steps:
            metrics = {name: float(value) for name, value in self._learn(group, fragments, command).items()}
        for path, optimizer in optimizers.items():
            if isinstance(optimizer, Optimizer):
                steps[path] = optimizer.unreported_steps
                if skipped := optimizer.skipped_steps:
                    metrics[SKIPPED] = max(skipped, metrics.get(SKIPPED, 0))
                if (norm := optimizer.gradient_norm()) is not None:
                    metrics[f"{_metric_prefix(path)}gradient_norm"] = norm
        if self.version.bit_count() == 1:  # soon, and then ever more rarely, in place of at the first checkpoint
            self._private[group].check()
            self.modes[group].state.check_unchanged()
        return max(steps.values(), default=0), metrics

    def _learn(self, group: str, fragments: list[Any], command: Command) -> Mapping[str, torch.Tensor | float]:
        """Learn with the observation statistics that the task began with, and then merge the new samples."""
        mode, context, pacing = self.modes[group], self._contexts[group], self._experiment.policy.pacing
        if pacing.updates or not fragments:
            return mode.learn(None, command)
        batch: Any = pacing.unit.data.join(fragments)
        if isinstance(batch, Fragment):
            for check in context.checks:
                check(batch)
            steps = context.charged(context.shaped(batch))
            batch = Batch(steps, mode.state, has_overrun=self._experiment.settings.env.is_vector)
        if (normalizer := mode.state.observation_normalizer) is None:
            return mode.learn(batch, command)
        is_first = not normalizer.is_fitted
        metrics = {} if is_first else mode.learn(batch, command)
        if isinstance(batch, Batch):
            self._count_observations(mode, batch.fragment)
        else:
            for statistics in batch.statistics:
                normalizer.merge(statistics)
        # The first batch only fits the statistics. A replay takes it too, as it normalizes when it samples.
        return mode.learn(batch, command) if is_first and pacing.is_replayed else metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def _changed_numbers(before: Any, now: Any) -> Iterator[tuple[float, float]]:
    """Yield the old and the new value of each number in which two configs differ."""
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before.keys() & now.keys():
            yield from _changed_numbers(before[key], now[key])
    elif _is_number(before) and _is_number(now) and before != now:
        yield before, now


@contextmanager
def _counting_steps(optimizers: Mapping[str, Any]) -> Iterator[Counter[str]]:
    """Count the steps of torch's own optimizers, by path. Muster's `Optimizer` counts its own."""
    steps: Counter[str] = Counter()

    def count(path: str, *_: object) -> None:
        steps[path] += 1

    with ExitStack() as hooks:
        for path, optimizer in optimizers.items():
            if not isinstance(optimizer, Optimizer):
                hooks.enter_context(optimizer.register_step_post_hook(partial(count, path)))
        yield steps


@contextmanager
def _no_denormals() -> Iterator[None]:
    """Flush denormal floats to zero.

    Adam's moments for a dead ReLU decay into such numbers, on which an Intel CPU takes 17 times as long.
    The setting is this thread's own. torch's threads inherit it as they start, which may be while a network is built.
    """
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def _metric_prefix(path: str) -> str:
    """Return the prefix of an optimizer's metrics: `actor_optimizer` and `optimizers["actor"]` both give `actor_`."""
    if path.isidentifier():
        return path.removesuffix("optimizer")
    words = (re.sub(r"_?optimizers?$", "", word) for word in re.findall(r"\w+", path))
    return "".join(f"{word}_" for word in words if word)
