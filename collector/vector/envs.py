"""A vector env whose steps and resets come apart, whatever its autoreset mode. It fails and restarts as a whole."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals, check_declared_shapes, find_faults
from muster.collector.envs.controls import apply_controls
from muster.collector.envs.failures import Failures
from muster.collector.envs.generators import seed_generators
from muster.collector.envs.gym_adapter import Crash
from muster.collector.envs.info import names_in
from muster.collector.info_metrics import InfoWarnings
from muster.collector.vector.answers import Reader
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import MASK, Spaces
from muster.core.system.errors import BadValue, ConfigError
from muster.core.system.seeding import derive_seed
from muster.worker.env_factory import EnvFactory
from muster.worker.service import WorkerSignals
from muster.worker.slot import Slot, free_port
from muster.worker.vector_env import VectorEnv


class VectorEnvs:
    """Call `reset` and `step` in turns."""

    spaces: Spaces

    def __init__(self, factory: EnvFactory, indices: range, seed: int, workspace: Path, signals: WorkerSignals) -> None:
        self._factory, self._indices, self._seed = factory, indices, seed
        self._workspace, self._signals = workspace, signals
        self._failures = Failures(factory.settings.max_failures, signals)
        self._warnings = InfoWarnings(factory.settings.info_keys, signals)
        self._controls: Controls = {}
        self._env: VectorEnv | None = None
        self._lives = self._steps = 0
        self._called_at: float | None = None
        self._first = self.reset(np.zeros(0, np.int64))
        """The first observations that the env has given, and `reset` has yet to."""

    def set_controls(self, controls: Controls) -> None:
        """The env is to read them as it resets a row. Episodes that nobody has seen yet start again with them."""
        self._controls = controls
        if controls and self._env is not None:
            apply_controls(self._env.env, controls, "collect")
            if not self._steps:
                self._first = self._reset_all(self._env)

    def reset(self, ended: Array) -> Arrivals | None:
        """Takes the rows whose episodes ended with the last step. Returns those in which one begins now."""
        while True:
            try:
                return self._start() if self._env is None else self._reset(self._env, ended)
            except (Exception, SystemExit) as error:
                self._fail(Crash.of(error), in_reset=True)

    def step(self, actions: Any) -> Arrivals | None:
        """None if no row has made a step: all were being reset, or the env has failed."""
        assert self._env is not None
        self._called_at = time.monotonic()
        try:
            return self._step(self._env, actions)
        except (Exception, SystemExit) as error:
            self._fail(Crash.of(error), in_reset=False)
            return None
        finally:
            self._called_at = None

    def describe_wait(self) -> str:
        seconds = 0 if (since := self._called_at) is None else time.monotonic() - since
        return "stepping envs" if seconds < 1 else f"the vector env has been in a step for {seconds:.0f} s"

    def close(self) -> None:
        env, self._env = self._env, None
        with suppress(Exception):  # it has failed already, or the run is over
            if env is not None:
                env.env.close()

    def _start(self) -> Arrivals:
        index, life = self._indices[0], (self._seed, self._lives)
        self._slot = Slot(index, free_port(()), derive_seed(*life), self._workspace / "slots" / str(index), "collect")
        self._lives, self._steps, self._first = self._lives + 1, 0, None
        self._factory.import_code()
        seed_generators(derive_seed(*life, "build"))
        self._env = VectorEnv(self._factory.build_vector(self._slot, len(self._indices)), len(self._indices))
        apply_controls(self._env.env, self._controls, "collect")
        return self._reset_all(self._env)

    def _reset_all(self, env: VectorEnv) -> Arrivals:
        seed_generators(self._slot.seed)
        observation, info = env.reset(seed=self._slot.seed % 2**31)
        spaces = Spaces.of(env.env.single_observation_space, env.env.single_action_space, info)
        check_declared_shapes(self._factory.settings, spaces)
        if found := spaces.differences(getattr(self, "spaces", spaces)):
            raise ConfigError(f"The vector env has come back with other spaces: {found}.")
        self.spaces, self._read = spaces, Reader(spaces, len(self._indices), self._factory.settings.info_keys)
        self._has_ended = np.zeros(len(self._indices), bool)
        return self._checked(self._read.resets(observation, info))

    def _reset(self, env: VectorEnv, ended: Array) -> Arrivals | None:
        first, self._first = self._first, None
        if env.autoreset == "Disabled" and len(ended):
            self._has_ended[ended] = True
            return self._checked(self._read.resets(*env.reset(options={"reset_mask": self._has_ended})).take(ended))
        if not self._has_ended[ended].all():
            raise ConfigError(
                "env.max_episode_steps: this vector env resets its own rows, and has let one go past that limit. "
                "Have it take max_episode_steps and truncate them, or give it the autoreset_mode Disabled."
            )
        return first

    def _step(self, env: VectorEnv, actions: Any) -> Arrivals | None:
        answer = env.step(actions)
        steps, info = self._read.steps(*answer), answer[-1]
        had_ended, self._has_ended = self._has_ended, steps.terminated | steps.truncated
        if env.autoreset == "SameStep" and len(ended := np.flatnonzero(self._has_ended)):
            self._first = self._as_first(steps.take(ended))
            self._read.put_finals(steps, ended, info)
        elif env.autoreset == "NextStep" and had_ended.any():
            self._check_no_step(resets := steps.take(np.flatnonzero(had_ended)))
            self._first, steps = self._as_first(resets), steps.take(np.flatnonzero(~had_ended))
        self._steps += 1
        if self._factory.settings.info_keys or MASK in info:
            self._warnings.note_names(set(names_in(info)), has_mask=self.spaces.mask_in is not None)
            self._warnings.note_numbers(steps.numbers, has_ended=bool(self._has_ended.any()))
        return self._checked(steps) if len(steps.envs) else None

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
            raise BadValue(f"in row {arrivals.envs[row]}, {fault.cause}")
        return arrivals

    def _fail(self, crash: Crash, *, in_reset: bool) -> None:
        self.close()
        self._failures.note(self._slot, crash, self._steps, in_reset=in_reset)
