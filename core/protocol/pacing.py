"""What a policy tells the commander: how to pace it, and the counters that its command mode reads."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from muster.core.data.fragment import Fragment
from muster.core.data.outcomes import Outcomes
from muster.core.protocol.messages import Command
from muster.core.system.errors import ConfigError


@dataclass(frozen=True)
class Unit:
    """What a batch is counted in, and all that follows from that."""

    name: Literal["steps", "episodes", "updates"]
    size_key: str
    """The setting that sizes the batches of a built-in algorithm."""
    data: type[Fragment] | type[Outcomes]
    """What collectors send."""
    has_steps: bool
    """Whether learn mode sees each step. If not it sees only returns, and is idle while they are played."""


STEPS = Unit("steps", "policy.collect.steps", Fragment, has_steps=True)
EPISODES = Unit("episodes", "policy.collect.population", Outcomes, has_steps=False)
UPDATES = Unit("updates", "policy.collect.steps", Fragment, has_steps=True)


@dataclass(frozen=True)
class Pacing:
    """Collecting goes in batches. Learning from batch k makes version k."""

    steps: int = 0
    """Env steps in a batch, over all collectors."""
    max_lag: int = 0
    """Batch k is collected with version k - 1 - max_lag. At 0 the two sides take turns."""
    is_replayed: bool = False
    """Whether learn mode keeps the steps. It then gets even the first batch, and batches may be thin."""
    envs: int = 0
    """Above 0, the run has one collector with this many envs, unless its `system` settings say otherwise."""

    episodes: int = 0
    """Instead of `steps`: a batch is this many whole episodes, and only their outcomes reach learn mode.

    If the command has `max_episode_steps`, they are cut there.
    """
    episodes_per_seed: int = 1
    """How many episodes in a row get the same seed."""

    updates: int = 0
    """Instead of `steps`: nothing is collected, and learn mode makes each version from its own data, with no batch.

    Each version moves the run's clock on by this many. So settings that count env steps count updates instead.
    """
    initial_updates: int = 0
    """With `steps`: learn mode first takes this many updates with no batch, before anything is collected."""

    def __post_init__(self) -> None:
        units = sum(size > 0 for size in (self.steps, self.episodes, self.updates))
        if units != 1 or (self.max_lag and not self.steps):
            raise ConfigError("policy: its Pacing needs one of steps, episodes and updates. Only steps can have lag.")

    @property
    def unit(self) -> Unit:
        return STEPS if self.steps else EPISODES if self.episodes else UPDATES

    @property
    def size(self) -> int:
        return self.steps or self.episodes or self.updates


@dataclass(frozen=True)
class Counters:
    """Where a batch stands in the run. None depends on timing, so schedules repeat exactly."""

    env_steps: int
    """The env steps in all earlier batches."""
    version: int
    """The version that learning from the batch starts from."""
    steps: int = 0
    """The steps in the batch itself. 0 if it is made of episodes."""
    updates: int = 0
    """The updates that are due where the batch has no new steps."""
    prior_steps: int = 0
    """The steps of `policy.experience`, which the learner had before the first env step."""


CommandMode = Callable[[Counters], Command]
