"""What `muster.policy.check_conformance` runs: a policy's training on a toy task."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from muster.core.config import ConfigSource
from muster.core.errors import MusterError, error_for
from muster.core.folder import RunFolder
from muster.core.seeding import evaluation_seeds
from muster.core.status import Summary
from muster.entry.display import Display
from muster.entry.launch import launch
from muster.entry.request import Request
from muster.policy.agent import load

_STEPS, _EPISODES = 8, 8
_GOAL = 0.9 * _STEPS


class Signs(gymnasium.Env[Any, Any]):
    """Shows 900 or 1,100, and pays 1 for the low action or the high one. Without its normalizer, a policy is lost."""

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
    own = {"preprocess": [{"type": "normalize"}], "eval": {"episodes": _EPISODES, "every_steps": 256}}
    config = {
        "env": {"factory": "muster.entry.conformance:Signs", "kwargs": {"actions": actions}},
        "policy": dict(policy) | own,
        "stop": {"eval_return": _GOAL, "env_steps": env_steps},
        "system": {"collectors": 1, "deterministic": True},
    }
    with tempfile.TemporaryDirectory(prefix="muster-conformance-") as scratch:
        folder, source = RunFolder(Path(scratch)), ConfigSource.of(config)
        learned = _run(Request(source, folder.path), serial=False)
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
        longer = source.changed({"stop": {"env_steps": 2 * learned.env_steps}})
        resumed = _run(Request(longer, folder.path, resume=True), serial=True)
        if resumed.version <= learned.version:
            raise MusterError("The resumed run made no new version.")


def _run(request: Request, *, serial: bool) -> Summary:
    with Display(quiet=True) as display:
        summary = launch(request, display, serial=serial)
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
