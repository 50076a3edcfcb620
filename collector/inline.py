"""The env manager that steps envs in the collector's own process."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from muster.collector.factory import EnvFactory
from muster.collector.hosted import Crash, HostedEnv, Started
from muster.collector.manager import Reply
from muster.collector.slot import Slot
from muster.core.errors import ConfigError


class InlineManager:
    """Calls are queued, and made in `receive`."""

    def __init__(self, factory: EnvFactory) -> None:
        self.current = 0
        self._factory = factory
        self._envs: dict[int, HostedEnv] = {}
        self._calls: deque[tuple[int, Callable[[Any], Reply], Any]] = deque()

    def start(self, env: int, slot: Slot) -> None:
        def build(slot: Slot) -> Started:
            hosted = HostedEnv(self._factory, slot)
            if any(hosted.env is other.env for other in self._envs.values()):
                raise ConfigError("env.factory gave the same object twice. It must build a new env on each call.")
            self._envs[env] = hosted
            return hosted.start()

        self._calls.append((env, build, slot))

    def reset(self, env: int, seed: int | None) -> None:
        self._calls.append((env, self._envs[env].reset, seed))

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        self._calls.extend([(env, self._envs[env].step, action) for env, action in zip(envs, actions, strict=True)])

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        replies, calls, deadline = [], self._calls, time.monotonic() + seconds
        while calls:
            self.current, call, argument = calls.popleft()
            try:
                reply = call(argument)
            except (Exception, SystemExit) as error:
                reply = Crash.of(error)
            replies.append((self.current, reply))
            if time.monotonic() > deadline:
                break
        return replies

    def stop(self, env: int) -> None:
        if (hosted := self._envs.pop(env, None)) is not None:
            with suppress(Exception):  # it has failed already, or the run is over
                hosted.close()

    def close(self) -> None:
        for env in list(self._envs):
            self.stop(env)
