"""A set of envs as arrays. Each is checked, and restarted alone when it fails."""

import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from muster.collector.envs.checks import Arrivals, find_faults
from muster.collector.envs.controls import check_names
from muster.collector.envs.failed_steps import FailedSteps
from muster.collector.envs.failures import Failures
from muster.collector.envs.gym_adapter import Crash, Outcome, Started
from muster.collector.info_warnings import InfoWarnings
from muster.collector.managers.inline import InlineManager
from muster.collector.managers.manager import Manager
from muster.collector.managers.pooled import PoolManager
from muster.collector.managers.processes import ProcessManager
from muster.collector.rows import RECEIVE_SECONDS, News, Rows
from muster.core.config.controls import Controls
from muster.core.config.source import ConfigSource
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces
from muster.core.system.errors import ConfigError
from muster.core.system.seeding import derive_seed
from muster.policy.runtime.experiment import Experiment
from muster.worker.env_factory import EnvFactory
from muster.worker.service import CallCounter, GaveUp, WorkerSignals
from muster.worker.slot import EnvMode, Slot, free_port


def _manager_for(factory: EnvFactory, mode: EnvMode, workspace: Path, calls: CallCounter) -> Manager:
    if factory.settings.in_processes:
        return ProcessManager(factory, workspace / "logs", calls)
    is_pooled = factory.settings.manager == "envpool" and mode == "collect"
    return PoolManager(factory, calls) if is_pooled else InlineManager(factory, calls)


def env_factory(experiment: Experiment, source: ConfigSource | None, mode: EnvMode = "eval") -> EnvFactory:
    settings, policy = experiment.settings, experiment.policy.settings
    key = "league" if settings.league else None
    if key is None and policy.eval.opponents and mode == "eval":
        key = "policy.eval.opponents"
    return EnvFactory.of(
        settings.env, source, groups=policy.groups, gives_state=policy.has_central_critic, gives_returns=key
    )


class EnvSet(Rows):
    """Envs that a `Manager` runs: inline, in a process each, or in EnvPool."""

    def __init__(
        self,
        factory: EnvFactory,
        indices: Sequence[int],
        mode: EnvMode,
        *,
        seed: int,
        workspace: Path,
        signals: WorkerSignals,
        lock_step: bool = False,
    ) -> None:
        """Start an env for each of the run-wide slot `indices`. With `lock_step`, `receive` waits for every env."""
        self._manager = _manager_for(factory, mode, workspace, signals.calls)
        self._indices, self.mode, self._seed = indices, mode, seed
        self._workspace, self._signals, self._lock_step = workspace, signals, lock_step
        self._controls: Controls = factory.settings.eval_controls if mode == "eval" else {}
        self._slots: dict[int, Slot] = {}
        self._lives = [0] * len(indices)
        self._failures = Failures(factory.settings, signals)
        self._failed_steps: FailedSteps | None = None
        self._failed: list[int] = []
        """The envs whose failed steps the next `receive` returns."""
        self._stopped: set[int] = set()
        """The envs that are to be built anew at their next reset."""
        self._seed_after_start: dict[int, int] = {}
        self._info_warnings = InfoWarnings(factory.settings.info_keys, signals)
        self._is_resetting = [True] * len(indices)
        self._called_at = np.full(len(indices), math.inf)
        self._early: list[tuple[int, Outcome]] = []
        self.step_count = np.zeros(len(indices), np.int64)
        """Steps since each env was built or last failed, or in an evaluation since its episode began."""
        self._episode_seeds: dict[int, int] = {}
        self._needs_ports, self._ports = factory.may_take_slot, set[int]()
        shares_process = not factory.settings.in_processes and len(indices) > 1
        if shares_process and (shared := factory.uncopyable(mode)):
            signals.warn(
                f"{', '.join(shared)} cannot be copied, so inline envs share it, though env processes would not. "
                "If an env changes it, create it inside env.factory.",
                topic="shared kwargs",
            )
        try:
            self._start_all()
        except BaseException:
            self.close()
            raise
        if (reward := factory.settings.failure_reward) is not None:
            self._failed_steps = FailedSteps(reward, len(self), self.spaces, len(factory.settings.info_keys))

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def idle(self) -> Array:
        return np.flatnonzero(np.isinf(self._called_at))

    def separate(self, generators: set[str]) -> bool:
        return self._manager.separate(generators)

    def set_controls(self, controls: Controls) -> None:
        """Set the controls for later resets. First episodes that `receive` has not yet given start again with them."""
        check_names(controls, self._attributes, self.mode)
        self._controls = controls
        while controls and self._early:
            env, _ = self._early.pop(0)
            self._reset(env, self._slots[env].seed)

    def reset(self, env: int, seed: int | None = None) -> None:
        if self.mode == "eval" and seed is not None:
            self._episode_seeds[env], self.step_count[env] = seed, 0
        if env not in self._stopped:
            return self._reset(env, seed)
        self._stopped.remove(env)
        self._start(env)
        if seed is not None:
            self._seed_after_start[env] = seed

    def _reset(self, env: int, seed: int | None) -> None:
        self._is_resetting[env], self._called_at[env] = True, time.monotonic()
        self._manager.reset(env, seed, self._controls)

    def step(self, envs: Array, actions: Sequence[Any]) -> None:
        self._called_at[envs] = time.monotonic()
        self._manager.step(envs.tolist(), actions)

    def receive(self) -> News:
        outcomes, lost = self._gather()
        while self._lock_step and len(outcomes) + len(self.idle) < len(self) and not self._signals.wrap_up:
            self._hold(outcomes)
            more_outcomes, more_lost = self._gather()
            outcomes, lost = outcomes + more_outcomes, lost + more_lost
        if self._lock_step:
            outcomes.sort(key=lambda pair: pair[0])
        resets = [pair for pair in outcomes if self._is_resetting[pair[0]]]
        steps = [pair for pair in outcomes if not self._is_resetting[pair[0]]] if resets else outcomes
        news = News(self._stack(steps, lost), self._stack(resets, lost), lost)
        if news.resets is not None:
            for env in news.resets.envs.tolist():
                self._is_resetting[env] = False
        if news.steps is not None:
            self.step_count[news.steps.envs] += 1
            self._info_warnings.note_steps(news.steps)
            self._failures.has_stepped = True
        if self._failed_steps is None:
            return news
        self._failed_steps.note_resets(news.resets)
        failed, self._failed = sorted(self._failed), []
        return news._replace(steps=self._failed_steps.joined(news.steps, failed))

    def describe_wait(self) -> str:
        env = self._manager.current
        if env is None:
            env = int(self._called_at.argmin())
        if (seconds := time.monotonic() - self._called_at[env]) < 1:
            return "stepping envs"
        call = "reset" if self._is_resetting[env] else "step"
        return f"env {self._indices[env]} has been in a {call} for {seconds:.0f} s"

    def close(self) -> None:
        self._manager.close()

    def _start_all(self) -> None:
        for env in range(len(self)):
            self._start(env)
        self._signals.activity = self.describe_wait
        started: list[tuple[int, Outcome]] = []
        while len(started) < len(self):
            if self._signals.wrap_up:
                raise GaveUp("stopped starting envs")
            started += self._gather()[0]
            self._hold(started)
        self._early = started

    def _hold(self, outcomes: list[tuple[int, Outcome]]) -> None:
        """Mark envs whose answers are kept back as neither idle nor waited for."""
        self._called_at[[env for env, _ in outcomes]] = sys.float_info.max

    def _start(self, env: int, *, failed_to_start: bool = False) -> None:
        """Start or restart an env in a new slot.

        Evaluation envs share one build seed, so that any of them can play any episode. One that failed to start gets
        its own, in case it drew a port or a file name.
        """
        index = self._indices[env]
        life = (self._seed, env, self._lives[env])
        self._lives[env] += 1
        port = free_port(self._ports) if self._needs_ports else 0
        self._ports.add(port)
        if env in self._slots:
            self._ports.discard(self._slots[env].port)
        self._slots[env] = slot = Slot(
            index=index,
            port=port,
            seed=derive_seed(*life),
            workdir=self._workspace / "slots" / str(index),
            mode=self.mode,
        )
        self.step_count[env] = 0
        self._is_resetting[env], self._called_at[env] = True, time.monotonic()
        build_seed = 0 if self.mode == "eval" and not failed_to_start else derive_seed(*life, "build")
        self._manager.start(env, slot, build_seed)

    def _gather(self) -> tuple[list[tuple[int, Outcome]], list[int]]:
        if self._early:
            outcomes, self._early = self._early, []
            return outcomes, []
        outcomes = []
        lost: list[int] = []
        for env, reply in self._manager.receive(RECEIVE_SECONDS):
            if isinstance(reply, Crash):
                self._fail(env, reply, lost, has_answered=False)
            elif isinstance(reply, Started):
                self._check_spaces(env, reply.spaces)
                self.time_limit, self._attributes = reply.time_limit, reply.attributes
                if self._controls or env in self._seed_after_start:
                    self._reset(env, self._seed_after_start.pop(env, self._slots[env].seed))
                else:
                    outcomes.append((env, reply.first))
            else:
                outcomes.append((env, reply))
        return outcomes, lost

    def _stack(self, outcomes: list[tuple[int, Outcome]], lost: list[int]) -> Arrivals | None:
        """Stack the valid outcomes into arrays. The envs that gave the others have failed."""
        if not outcomes:
            return None
        envs, replies = zip(*outcomes, strict=True)
        parts, reward, terminated, truncated, numbers, names, agents = zip(*replies, strict=True)
        if any(names):
            self._info_warnings.note_names(set().union(*names), has_mask=self.spaces.mask_in is not None)
        arrivals = Arrivals(
            np.array(envs, np.int64),
            dict(zip(self._part_names, map(np.array, zip(*parts, strict=True)), strict=True)),
            np.array(reward, np.float64),
            np.array(terminated, bool),
            np.array(truncated, bool),
            np.array(numbers) if len(numbers[0]) else np.empty((len(envs), 0)),
            *(map(np.array, zip(*agents, strict=True)) if agents[0] else ()),
        )
        if faults := find_faults(arrivals, self.spaces):
            for row, fault in faults.items():
                self._fail(envs[row], fault, lost, has_answered=True)
            return self._stack([pair for row, pair in enumerate(outcomes) if row not in faults], lost)
        self._called_at[arrivals.envs] = math.inf
        return arrivals

    def _fail(self, env: int, crash: Crash, lost: list[int], *, has_answered: bool) -> None:
        """End the env's episode with a failed step, or else restart the env and add it to `lost`.

        After a failed step, an env that only gave NaN is just reset, unless that did not help the time before.
        """
        slot, steps, in_reset = self._slots[env], int(self.step_count[env]), self._is_resetting[env]
        is_evaluation = env in self._episode_seeds
        seed = self._episode_seeds.pop(env, slot.seed)
        self._seed_after_start.pop(env, None)
        if in_reset or not self._failures.is_part_of_task(crash):
            self._failures.note(slot.index, seed, crash, steps, in_reset=in_reset, is_evaluation=is_evaluation)
            self._manager.stop(env)
            self._start(env, failed_to_start=not steps and in_reset and not is_evaluation)
            lost.append(env)
            return
        self._failures.note_failed_step(slot.index, seed, crash, steps, is_evaluation=is_evaluation)
        self._failed.append(env)
        self.step_count[env], self._called_at[env] = 0, math.inf
        if not (has_answered and steps):
            self._manager.stop(env)
            self._stopped.add(env)

    def _check_spaces(self, env: int, spaces: Spaces) -> None:
        if not hasattr(self, "spaces"):
            self.spaces, self._part_names = spaces, list(spaces.stored)
        if found := spaces.differences(self.spaces):
            raise ConfigError(f"env {self._indices[env]} has other spaces than the first: {found}.")
