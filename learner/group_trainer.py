"""Trains an env's groups of agents side by side, each with its own learn mode."""

from dataclasses import replace
from typing import Any

import torch

from muster.core.data.agents import GroupFragments, part_name
from muster.core.data.spaces import Spaces
from muster.core.protocol.messages import Lesson
from muster.core.system.seeding import derive_seed
from muster.learner.trainer import Hook, Trainer
from muster.policy.runtime.experiment import Experiment
from muster.policy.runtime.snapshot import Snapshot


class GroupTrainer:
    """To its service it is one `Trainer`."""

    def __init__(self, experiment: Experiment, spaces: Spaces, device: torch.device) -> None:
        self._spaces = spaces
        self._trainers = {
            name: Trainer(experiment, group.spaces, device, name) for name, group in spaces.groups.items()
        }

    @property
    def version(self) -> int:
        return min(trainer.version for trainer in self._trainers.values())

    def learn(
        self, lesson: Lesson, fragments: list[GroupFragments], after_update: Hook = lambda: None
    ) -> tuple[int, dict[str, float]]:
        """The most gradient steps that any group took, and the metrics: as `NAME/GROUP` if there are several groups."""
        updates = 0
        metrics: dict[str, float] = {}
        for name, trainer in self._trainers.items():
            own = lesson.model_copy(update={"seed": derive_seed(lesson.seed, name)})
            parts: list[Any] = [each.groups[name] for each in fragments if name in each.groups]
            count, found = trainer.learn(own, parts, after_update)
            updates = max(updates, count)
            metrics |= {f"{key}/{name}": value for key, value in found.items()} if len(self._trainers) > 1 else found
        return updates, metrics

    def snapshot(self) -> Snapshot:
        parts = {name: trainer.snapshot() for name, trainer in self._trainers.items()}
        state = {part_name(name, key): arrays for name, part in parts.items() for key, arrays in part.state.items()}
        return replace(next(iter(parts.values())), spaces=self._spaces, state=state)

    def dump(self) -> dict[str, Any]:
        groups = {name: trainer.dump() for name, trainer in self._trainers.items()}
        return {"version": self.version, "env_steps": next(iter(groups.values()))["env_steps"], "groups": groups}

    def load(self, tree: dict[str, Any]) -> None:
        for name, trainer in self._trainers.items():
            trainer.load(tree["groups"][name])
