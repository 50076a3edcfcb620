"""What an env manager does: it runs envs somewhere, and hands back their replies as they come."""

from collections.abc import Sequence
from typing import Any, Protocol

from muster.collector.envs.gym_adapter import Crash, Outcome, Started
from muster.core.config.controls import Controls
from muster.worker.slot import Slot

Reply = Outcome | Started | Crash


class Manager(Protocol):
    """An env has one call outstanding at most. Each call gets one reply, and none of them blocks."""

    @property
    def current(self) -> int | None:
        """Where envs take turns, the one whose turn it is."""

    def start(self, env: int, slot: Slot, build_seed: int) -> None:
        """`build_seed` is for the global generators while the env is constructed."""

    def reset(self, env: int, seed: int | None, controls: Controls) -> None: ...

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None: ...

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        """The replies that are ready, spending about this long at most."""

    def separate(self, generators: set[str]) -> bool:
        """From its next seeded reset, each env has its own state of these. True if the envs shared one till now."""

    def stop(self, env: int) -> None: ...

    def close(self) -> None: ...
