"""What an env manager does: it runs envs somewhere, and hands back their replies as they come."""

from collections.abc import Sequence
from typing import Any, Protocol

from muster.collector.envs.gym_adapter import Crash, Outcome, Started
from muster.core.config.controls import Controls
from muster.worker.slot import Slot

Reply = Outcome | Started | Crash


class Manager(Protocol):
    """Runs envs. Each env has one call outstanding at most, each call gets one reply, and no call blocks."""

    current: int | None = None
    """The env that is being called, if the manager calls them one after another."""

    def start(self, env: int, slot: Slot, build_seed: int) -> None:
        """Build and reset an env. `build_seed` seeds the global generators while it is constructed."""

    def reset(self, env: int, seed: int | None, controls: Controls) -> None: ...

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None: ...

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        """Return the replies that are ready, spending about this long at most."""

    def separate(self, generators: set[str]) -> bool:
        """Give each env its own state of these global generators. Return True if they shared one until now."""
        return False

    def stop(self, env: int) -> None: ...

    def close(self) -> None: ...
