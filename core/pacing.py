"""What a policy tells the commander: how to pace it, and the counters that its command mode reads."""

from collections.abc import Callable
from dataclasses import dataclass

from muster.core.messages import Command


@dataclass(frozen=True)
class Pacing:
    """Collecting goes in batches. Learning from batch k makes version k."""

    steps: int
    """Env steps in a batch, over all collectors."""
    max_lag: int = 0
    """Batch k is collected with version k - 1 - max_lag. At 0 the two sides take turns."""


@dataclass(frozen=True)
class Counters:
    """Where a batch stands in the run. Neither depends on timing, so schedules repeat exactly."""

    env_steps: int
    """In all the batches before it."""
    version: int
    """The version that it is learned on top of."""


CommandMode = Callable[[Counters], Command]
