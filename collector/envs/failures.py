"""Counts and reports each env's failures, and ends the run at `env.max_failures`."""

from collections import defaultdict

from muster.collector.envs.gym_adapter import Crash
from muster.core.system.errors import ConfigError, Fatal
from muster.worker.service import WorkerSignals
from muster.worker.slot import Slot

_HEALTHY_STEPS = 10_000
"""After this many steps without a failure, an env's crashes are forgotten. Its bad values still count."""


class Failures:
    def __init__(self, most: int, signals: WorkerSignals) -> None:
        self._most, self._signals = most, signals
        self._by_env: defaultdict[int, list[Crash]] = defaultdict(list)
        self._last_cause = ""
        """The cause of the latest failure. If the next has the same, its traceback is left out."""

    def note(self, slot: Slot, crash: Crash, steps: int, *, in_reset: bool, episode_seed: int | None = None) -> None:
        """Report a failure after `steps` steps. Raise if it ends the run, or else the caller restarts the env.

        A failure in an evaluation episode, which has an `episode_seed`, counts against that episode and not the env.
        """
        if crash.is_config_error:
            raise ConfigError(crash.cause)
        moment = "in a reset" if in_reset else f"at step {steps + 1}"
        which = f"seed {slot.seed}" if episode_seed is None else f"evaluation episode with seed {episode_seed}"
        message = f"env {slot.index} ({which}) failed {moment}: {crash.cause}"
        if episode_seed is None:
            self._count(slot, crash._replace(cause=message), steps)
        self._signals.last_env_failure = message
        message = message.partition("\n")[0] if crash.cause == self._last_cause else message
        self._last_cause = crash.cause
        self._signals.warn(f"{message}\nIt is being restarted.", env_restart=True)

    def _count(self, slot: Slot, crash: Crash, steps: int) -> None:
        failures = self._by_env[slot.index]
        if steps >= _HEALTHY_STEPS:
            failures[:] = [failure for failure in failures if failure.is_bad_value]
        failures.append(crash)
        if len(failures) >= self._most:
            raise Fatal(
                f"{failures[0].cause}\nThis env has now failed {len(failures)} times (env.max_failures). "
                "The policy never sees a step that fails, so it learns nothing of what led to it."
            )
