"""Counts and reports each env's failures, and ends the run if an env does little else."""

import logging
from collections import defaultdict
from dataclasses import dataclass, field

from muster.collector.envs.gym_adapter import Crash
from muster.core.config.settings import EnvSettings
from muster.core.protocol.messages import FAILED_STEP
from muster.core.system.errors import ConfigError, Fatal
from muster.worker.service import WorkerSignals

log = logging.getLogger(__name__)

_HEALTHY_STEPS = 10_000
"""With `env.max_failures`: after this many steps without a failure, an env's crashes are forgotten."""
_MOST_FAILURES = 3
STEPS_FOR_A_FAILURE, _MOST_EARNED = 20, 20
"""Without `env.max_failures`: so many good steps earn an env one more failure, and it can save up so many."""
_MOST_AT_THE_START, _MOST_IN_A_ROW = 10, 100
"""With `env.failure_reward`: the failed steps in a row that end the run, before any step was good and after."""


@dataclass
class _History:
    crashes: list[Crash] = field(default_factory=list)
    earned: float = 0
    in_a_row: int = 0


class Failures:
    def __init__(self, settings: EnvSettings, signals: WorkerSignals) -> None:
        self._settings, self._signals = settings, signals
        self._by_env: defaultdict[int, _History] = defaultdict(_History)
        self._last_cause = ""
        """The cause of the latest failure. If the next has the same, its traceback is left out."""
        self.has_stepped = False
        """Whether any of the envs has taken a good step. The owner of the envs sets it."""

    def is_part_of_task(self, crash: Crash) -> bool:
        """Return whether a step that crashed so is learned from. A wrong shape or type is a bug, and never is."""
        return self._settings.failure_reward is not None and not (crash.is_config_error or crash.is_bad_value)

    def note(
        self, index: int, seed: int, crash: Crash, steps: int, *, in_reset: bool, is_evaluation: bool = False
    ) -> None:
        """Report a failure that loses its episode, after `steps` good ones. Raise if it ends the run.

        A failure in an evaluation episode, whose `seed` is given, counts against that episode and not the env.
        """
        if crash.is_config_error:
            raise ConfigError(crash.cause)
        message = _describe(index, seed, crash, None if in_reset else steps, is_evaluation)
        if not is_evaluation:
            self._count(self._by_env[index], crash._replace(cause=message), steps, in_reset)
        self._signals.last_env_failure = message
        self._signals.warn(f"{self._without_repeat(message, crash)}\nIt is being restarted.", env_restart=True)

    def note_failed_step(self, index: int, seed: int, crash: Crash, steps: int, *, is_evaluation: bool = False) -> None:
        """Report a failed step that is learned from, after `steps` good ones. Raise if the env takes no good ones."""
        message, history = _describe(index, seed, crash, steps, is_evaluation), self._by_env[index]
        log.info("%s", self._without_repeat(message, crash))
        self._signals.count_failed_step()
        self._signals.warn(f"{message}\nSuch steps end their episodes with env.failure_reward.", topic=FAILED_STEP)
        history.earned = min(_MOST_EARNED, history.earned + steps / STEPS_FOR_A_FAILURE)
        history.in_a_row = 1 if steps or is_evaluation else history.in_a_row + 1
        if history.in_a_row >= (_MOST_IN_A_ROW if self.has_stepped else _MOST_AT_THE_START):
            advice = " If the policy has learned to fail at once, lower env.failure_reward." if self.has_stepped else ""
            raise Fatal(f"{message}\nThis env has failed {history.in_a_row} times with no good step between.{advice}")

    def _without_repeat(self, message: str, crash: Crash) -> str:
        is_repeated, self._last_cause = crash.cause == self._last_cause, crash.cause
        return message.partition("\n")[0] if is_repeated else message

    def _count(self, history: _History, crash: Crash, steps: int, in_reset: bool) -> None:
        most, crashes = self._settings.max_failures, history.crashes
        if most is None:
            history.earned = min(_MOST_EARNED, history.earned + steps / STEPS_FOR_A_FAILURE)
            if history.earned >= 1 and not crash.is_bad_value:
                history.earned -= 1
                crashes[:] = [each for each in crashes if each.is_bad_value or history.earned < _MOST_FAILURES]
                return
        elif steps >= _HEALTHY_STEPS:
            crashes[:] = [each for each in crashes if each.is_bad_value]
        crashes.append(crash)
        if len(crashes) >= (most or _MOST_FAILURES):
            is_learnable = self._settings.failure_reward is None and not (in_reset or crash.is_bad_value)
            advice = " If actions can cause this, set env.failure_reward, so that the policy learns to avoid it."
            raise Fatal(
                f"{crashes[0].cause}\nThis env has now failed {len(crashes)} times (env.max_failures)."
                + (advice if is_learnable else "")
            )


def _describe(index: int, seed: int, crash: Crash, steps: int | None, is_evaluation: bool) -> str:
    which = f"evaluation episode with seed {seed}" if is_evaluation else f"seed {seed}"
    return f"env {index} ({which}) failed {'in a reset' if steps is None else f'at step {steps + 1}'}: {crash.cause}"
