"""A vector env as `Rows`, whatever its autoreset mode. It steps, fails and restarts as a whole."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals, find_faults
from muster.collector.envs.controls import apply_controls
from muster.collector.envs.failed_steps import FailedSteps
from muster.collector.envs.failures import Failures
from muster.collector.envs.generators import seed_generators
from muster.collector.envs.gym_adapter import Crash
from muster.collector.envs.info import names_in
from muster.collector.info_warnings import InfoWarnings
from muster.collector.rows import News, Rows
from muster.collector.vector.answers import Reader
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Spaces
from muster.core.system.errors import ConfigError, Fatal
from muster.core.system.seeding import derive_seed
from muster.worker.env_factory import EnvFactory
from muster.worker.service import WorkerSignals
from muster.worker.slot import Slot, free_port
from muster.worker.vector_env import VectorEnv


class _RowFailed(Exception):
    def __init__(self, row: int, fault: Crash) -> None:
        self.crash = fault._replace(cause=f"in row {row}, {fault.cause}")


class VectorRows(Rows):
    """Notes calls to a vector env, and makes them in `receive`. In NextStep mode, a row that has ended is idle."""

    steps_together = True

    def __init__(self, factory: EnvFactory, indices: range, seed: int, workspace: Path, signals: WorkerSignals) -> None:
        self._factory, self._indices, self._seed = factory, indices, seed
        self._workspace, self._signals = workspace, signals
        self.time_limit = factory.settings.max_episode_steps
        self._failures = Failures(factory.settings, signals)
        self._failed_steps: FailedSteps | None = None
        self._warnings = InfoWarnings(factory.settings.info_keys, signals)
        self._controls: Controls = {}
        self._env: VectorEnv | None = None
        self._lives = self._steps = 0
        self._called_at: float | None = None
        self._actions: Any = None
        self._to_reset: list[int] = []
        self._first: Arrivals | None = None
        """First observations that the env has given, and that the next `receive` returns."""
        first = None
        while first is None:
            first = self.receive().resets
        self._first = first
        if (reward := factory.settings.failure_reward) is not None:
            self._failed_steps = FailedSteps(reward, len(self), self.spaces, len(factory.settings.info_keys))

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def idle(self) -> Array:
        is_busy = self._env is None or self._first is not None or self._actions is not None or bool(self._to_reset)
        return np.arange(0) if is_busy else np.arange(len(self))

    def set_controls(self, controls: Controls) -> None:
        """Set the controls on the env now. First episodes that `receive` has not yet given start again with them."""
        self._controls = controls
        if controls and self._env is not None:
            apply_controls(self._env.env, controls, "collect")
            if not self._steps and self._first is not None:
                self._first = self._reset_all(self._env, self._slot.seed)

    def reset(self, env: int, seed: int | None = None) -> None:
        """Note a row to reset, unless its episode has ended in an env that resets its own rows."""
        if self.can_cut or not self._has_ended[env]:
            self._to_reset.append(env)

    def step(self, envs: Array, actions: Any) -> None:
        self._actions = actions

    def receive(self) -> News:
        actions, self._actions = self._actions, None
        self._called_at = time.monotonic()
        try:
            if self._env is None:
                news = News(None, self._start(), [])
            else:
                news = self._reset(self._env) if actions is None else self._step(self._env, actions)
        except Fatal:
            raise
        except (Exception, SystemExit) as error:
            self.close()
            crash = error.crash if isinstance(error, _RowFailed) else Crash.of(error)
            self._failures.note(self._slot.index, self._slot.seed, crash, self._steps, in_reset=actions is None)
            return News(None, None, list(range(len(self))))
        finally:
            self._called_at = None
        if self._failed_steps is not None:
            self._failed_steps.note_resets(news.resets)
        return news

    def describe_wait(self) -> str:
        called_at = self._called_at
        seconds = 0 if called_at is None else time.monotonic() - called_at
        return "stepping envs" if seconds < 1 else f"the vector env has been in a call for {seconds:.0f} s"

    def close(self) -> None:
        env, self._env = self._env, None
        if env is not None:
            with suppress(Exception):  # it has failed already, or the run is over
                env.env.close()

    def _start(self) -> Arrivals:
        index, life = self._indices[0], (self._seed, self._lives)
        self._slot = Slot(index, free_port(()), derive_seed(*life), self._workspace / "slots" / str(index), "collect")
        self._lives, self._steps = self._lives + 1, 0
        self._factory.import_code()
        seed_generators(derive_seed(*life, "build"))
        self._env = VectorEnv(self._factory.build_vector(self._slot, len(self)), len(self))
        self.can_cut = self._env.autoreset == "Disabled"
        apply_controls(self._env.env, self._controls, "collect")
        return self._reset_all(self._env, self._slot.seed)

    def _reset_all(self, env: VectorEnv, seed: int) -> Arrivals:
        seed_generators(seed)
        self._signals.calls.resets += len(self)
        observation, info = env.reset(seed=seed % 2**31)
        spaces = Spaces.of(env.env.single_observation_space, env.env.single_action_space, info)
        if found := spaces.differences(getattr(self, "spaces", spaces)):
            raise ConfigError(f"The vector env has come back with other spaces: {found}.")
        self.spaces, self._read = spaces, Reader(spaces, len(self), self._factory.settings.info_keys)
        self._has_ended, self._to_reset, self._first = np.zeros(len(self), bool), [], None
        return self._checked(self._read.resets(observation, info))

    def _reset(self, env: VectorEnv) -> News:
        rows, first = np.array(self._to_reset, np.int64), self._first
        self._to_reset, self._first = [], None
        if not len(rows):
            return News(None, first, [])
        if not self.can_cut:  # one row cannot be reset alone, so all start again
            return News(None, self._reset_all(env, derive_seed(self._slot.seed, self._steps)), list(range(len(self))))
        mask = np.zeros(len(self), bool)
        mask[rows] = True
        self._signals.calls.resets += len(rows)
        return News(None, self._checked(self._read.resets(*env.reset(options={"reset_mask": mask})).take(rows)), [])

    def _step(self, env: VectorEnv, actions: Any) -> News:
        resetting = int(np.count_nonzero(self._has_ended)) if env.autoreset == "NextStep" else 0
        self._signals.calls.steps += len(self) - resetting
        self._signals.calls.resets += resetting
        answer = env.step(actions)
        steps, info = self._read.steps(*answer), answer[-1]
        resets = None
        had_ended, self._has_ended = self._has_ended, steps.terminated | steps.truncated
        if env.autoreset == "SameStep" and self._has_ended.any():
            ended = np.flatnonzero(self._has_ended)
            self._signals.calls.resets += len(ended)
            self._first = self._as_first(steps.take(ended))
            self._read.put_finals(steps, ended, info, env.final_info(info))
        elif env.autoreset == "NextStep" and had_ended.any():
            resets, steps = steps.take(np.flatnonzero(had_ended)), steps.take(np.flatnonzero(~had_ended))
            self._check_no_step(resets)
            resets = self._as_first(resets)
        self._steps += 1
        if self._factory.settings.info_keys or MASK in info:
            self._warnings.note_names(set(names_in(info)), has_mask=self.spaces.mask_in is not None)
            self._warnings.note_steps(steps)
        if not len(steps.envs):
            return News(None, resets, [])
        return News(self._checked(steps) if self._failed_steps is None else self._with_failed_steps(steps), resets, [])

    def _with_failed_steps(self, steps: Arrivals) -> Arrivals | None:
        """Return the steps, with a failed step in place of each that gave NaN."""
        assert self._failed_steps is not None
        faults = find_faults(steps, self.spaces)
        self._failures.has_stepped |= len(faults) < len(steps.envs)
        for place, fault in faults.items():
            row = int(steps.envs[place])
            if not self._failures.is_part_of_task(fault):
                raise _RowFailed(row, fault)
            good_steps = int(self._failed_steps.good_steps[row])
            self._failures.note_failed_step(self._indices[row], self._slot.seed, fault, good_steps)
        return self._failed_steps.joined(steps.without(faults), steps.envs[list(faults)].tolist())

    def _check_no_step(self, resets: Arrivals) -> None:
        words = "Its autoreset_mode is NextStep, so the call after an episode's end only resets that row"
        if (resets.terminated | resets.truncated).any():
            raise ConfigError(f"The vector env ended an episode twice in a row. {words}.")
        if resets.reward.any():
            self._signals.warn(
                f"The vector env gave a reward for a reset, which is left out. {words}. If it resets at once, "
                "declare SameStep: each episode's last observation is otherwise that of the next.",
                topic="autoreset",
            )

    def _as_first(self, rows: Arrivals) -> Arrivals:
        flags = np.zeros(len(rows.envs), bool)
        return self._checked(rows._replace(terminated=flags, truncated=flags))

    def _checked(self, arrivals: Arrivals) -> Arrivals:
        for row, fault in find_faults(arrivals, self.spaces).items():
            raise _RowFailed(arrivals.envs[row], fault)
        return arrivals
