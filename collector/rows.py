"""`Rows`, the interface between a set of envs and whatever plays them."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from muster.collector.envs.checks import Arrivals
from muster.core.config.controls import Controls
from muster.core.data.archive import Array
from muster.core.data.spaces import Spaces

RECEIVE_SECONDS = 0.1


class News(NamedTuple):
    """The answers that have come since the last `receive`."""

    steps: Arrivals | None
    resets: Arrivals | None
    lost: list[int]
    """Envs whose episodes broke off. Their last call never happened, and each may come back as a reset."""


class Rows(Protocol):
    """A set of envs, counted from 0. Each begins with a reset of its own, and has one call outstanding at most.

    `reset` and `step` return at once, and their answers come from `receive`. The defaults here are for envs that the
    collector itself builds and can step one by one.
    """

    spaces: Spaces
    time_limit: int | None
    """`env.max_episode_steps`, or else the limit that the env declares."""
    steps_together: bool = False
    """Whether `step` has to name all envs. It then takes their actions as arrays."""
    can_cut: bool = True
    """Whether one env can be reset in the middle of an episode, without the others losing theirs."""
    is_shared: bool = False
    """Whether training and evaluation share the same envs, so that their tasks have to be interleaved."""

    def __len__(self) -> int: ...

    @property
    def idle(self) -> Array:
        """The envs that owe no answer."""

    @property
    def is_attended(self) -> bool:
        """Whether any env could take a call now. If none can, the collector leaves tasks to others."""
        return True

    @property
    def patience_seconds(self) -> float:
        """How long a task waits for an answer. One that comes later goes to a later task."""
        return float("inf")

    def set_controls(self, controls: Controls) -> None:
        """Set attributes of the envs. They take effect at each env's next reset."""

    def reset(self, env: int, seed: int | None = None) -> None: ...

    def step(self, envs: Array, actions: Sequence[Any]) -> None: ...

    def receive(self) -> News:
        """Return the answers that are ready within `RECEIVE_SECONDS`."""

    def release(self, envs: Array) -> None:
        """Say that the caller has no further episode for these envs."""
        return

    def separate(self, generators: set[str]) -> bool:
        """Give each env its own state of these global generators. Return True if they shared one until now."""
        return False

    def describe_wait(self) -> str:
        """Say for the run's status what `receive` is waiting for."""

    def close(self) -> None:
        return
