"""What `check_conformance` runs: a policy's training on a toy task."""

import copy
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.core.config.source import ConfigSource
from muster.core.data.agents import GroupFragments
from muster.core.data.archive import Segment
from muster.core.data.folder import RunFolder
from muster.core.protocol.messages import Lesson
from muster.core.protocol.pacing import Counters
from muster.core.protocol.status import Summary
from muster.core.system.errors import ConfigError, MusterError, error_for
from muster.core.system.seeding import evaluation_seeds
from muster.entry.launch.local import start_run
from muster.entry.launch.request import Request
from muster.entry.launch.roles import service_for
from muster.entry.launch.run import Run
from muster.entry.launch.serial import SerialRoles
from muster.entry.terminal.display import Display
from muster.learner.checkpoints import FORMAT
from muster.learner.service import LearnerService
from muster.learner.trainer import Trainer
from muster.policy.runtime.loading import load
from muster.policy.settings import scheduled_rates
from muster.policy.tape import taping
from muster.policy.tape.audit import false_declaration
from muster.worker.worker import WorkerOptions

_STEPS, _EPISODES = 8, 8
_COMPARED_VERSIONS, _PLAIN_EVERY_VERSIONS = 8, 4
_ROUNDING_SHARE = 0.1
"""How far two ways of rounding may end apart after the many updates of a lesson, as a share of its whole move."""
_GOAL = 0.9 * _STEPS


class Signs(gymnasium.Env[Any, Any]):
    """A toy env that shows 900 or 1,100, and pays 1 for the low or the high action. It needs a normalizer."""

    def __init__(self, actions: str) -> None:
        self.observation_space = gymnasium.spaces.Box(900, 1100, (1,))
        self.action_space = gymnasium.spaces.Discrete(2) if actions == "discrete" else gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._left = _STEPS
        return self._show(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        reward = 1 - abs(np.asarray(action).item() - self._wanted)
        self._left -= 1
        return self._show(), reward, False, not self._left, {}

    def _show(self) -> Any:
        self._wanted = int(self.np_random.integers(2))
        return np.array([900 + 200 * self._wanted], np.float32)


def check(policy: Mapping[str, Any], actions: str, env_steps: int) -> None:
    own = {
        "preprocess": [{"type": "normalize"}],
        "eval": {"episodes": _EPISODES, "every_steps": 256, "final_episodes": 0},
    }
    config = {
        "env": {"factory": "muster.entry.tools.conformance:Signs", "kwargs": {"actions": actions}},
        "policy": dict(policy) | own,
        "stop": {"eval_return": _GOAL, "env_steps": env_steps},
        "system": {"collectors": 1, "deterministic": True},
    }
    with tempfile.TemporaryDirectory(prefix="muster-conformance-") as scratch:
        folder, source, display = RunFolder(Path(scratch)), ConfigSource.of(config), Display(quiet=True)
        learned = _run(start_run(Request(source, folder.path), display))
        if learned.stop_reason != "eval_return":
            raise MusterError(
                f"The policy scored {learned.best_eval_return:.2f} of {_STEPS} after {learned.env_steps:,} env steps, "
                f"and random play scores {_STEPS / 2}. Is all that learn mode changes a parameter or a buffer of the "
                "shared state?"
            )
        if not np.isclose(score := _score(folder, config, actions), learned.best_eval_return or 0, atol=1e-4):
            raise MusterError(
                f"The best snapshot scored {learned.best_eval_return} in the run, but {score} when loaded. "
                "Eval mode must act on its inputs and the shared state alone."
            )
        more_steps = _COMPARED_VERSIONS * learned.env_steps // max(1, learned.version)
        longer = source.changed({"stop": {"env_steps": learned.env_steps + more_steps}})
        with taping("always"):
            resumed = _run(Run(SerialRoles(Request(longer, folder.path, resume=True), display, _comparing), display))
        if resumed.version <= learned.version:
            raise MusterError("The resumed run made no new version.")


class _ComparedTrainer(Trainer):
    """A trainer that checks that a new one, started from its checkpoint, learns the same: with tapes, and without."""

    def learn(self, lesson: Lesson, fragments: list[GroupFragments]) -> tuple[int, dict[str, float]]:
        checkpoint, before = FORMAT.dump(_in_one_piece(self.dump())), copy.deepcopy(_outcome(self, 0, {}))
        lesson = self._with_other_rates(lesson)

        def resumed() -> dict[str, Any]:
            trainer = Trainer(self._experiment, self._spaces, self._device)
            trainer.load(FORMAT.load(checkpoint, "the checkpoint"))
            return _outcome(trainer, *trainer.learn(lesson, copy.deepcopy(fragments)))

        first, second = resumed(), resumed()
        updates, metrics = super().learn(lesson, fragments)
        for name, value in _outcome(self, updates, metrics).items():
            is_timing = name in metrics and first.get(name) != second.get(name)
            if not is_timing and (name not in first or not np.allclose(value, first[name], 1e-5, 1e-7)):
                raise ConfigError(
                    f"policy: a learner resumed from a checkpoint got another {name} than one that never stopped. "
                    "Keep learn mode's state in its attributes or in a state_dict, not in a closure, a global or a "
                    "module's plain attribute, and draw randomness from the global generators."
                )
        if lesson.version % _PLAIN_EVERY_VERSIONS == 0:
            with taping("never"):
                plain = resumed()
            if _distance(plain, first) > _ROUNDING_SHARE * _distance(plain, before):
                raise false_declaration(next(iter(self.modes.values())), "it learns something else without a tape")
        return updates, metrics

    def _with_other_rates(self, lesson: Lesson) -> Lesson:
        """Change each schedule's value from lesson to lesson, so that a tape that keeps the first is found out."""
        rates = scheduled_rates(self._experiment.policy.settings, Counters(env_steps=0, version=0))
        factor = 1 - lesson.version % 3 / 10
        command = {name: factor * value if name in rates else value for name, value in lesson.command.items()}
        return lesson.model_copy(update={"command": command})


def _outcome(trainer: Trainer, updates: int, metrics: dict[str, float]) -> dict[str, Any]:
    state = trainer.snapshot().state
    arrays = {f"{component}.{name}": array for component in state for name, array in state[component].items()}
    arrays = {name: array for name, array in arrays.items() if isinstance(array, np.ndarray)}
    return arrays | metrics | {"updates": updates}


def _distance(one: dict[str, Any], other: dict[str, Any]) -> float:
    """Return the sum of the differences between the weights of two outcomes."""
    weights = [name for name, value in one.items() if getattr(value, "dtype", None) == np.float32]
    return sum(float(np.abs(one[name] - other[name]).sum()) for name in weights)


def _in_one_piece(value: Any) -> Any:
    value = value.tree if isinstance(value, Segment) else value
    return {key: _in_one_piece(item) for key, item in value.items()} if isinstance(value, dict) else value


def _comparing(options: WorkerOptions) -> Any:
    return partial(LearnerService, trainer=_ComparedTrainer) if options.role == "learner" else service_for(options)


def _run(run: Run) -> Summary:
    summary = run.wait()
    if summary.exit_status:
        raise error_for(summary.exit_status, summary.error or "The check was interrupted.")
    return summary


def _score(folder: RunFolder, config: Mapping[str, Any], actions: str) -> float:
    agent, env, total = load(folder.best, config), Signs(actions), 0.0
    for seed in evaluation_seeds(0, _EPISODES):
        agent.reset()
        observation, _ = env.reset(seed=seed)
        for _step in range(_STEPS):
            observation, reward, *_rest = env.step(agent.act(observation))
            total += reward
    return total / _EPISODES
