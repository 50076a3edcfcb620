"""The env manager that steps envs in the collector's own process."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from muster.collector.envs.adapters import Adapter, build_adapter
from muster.collector.envs.generators import States, get_states, seed_generators, set_states
from muster.collector.envs.gym_adapter import Crash, Outcome, Started
from muster.collector.managers.manager import Manager, Reply
from muster.core.config.controls import Controls
from muster.core.system.errors import ConfigError
from muster.worker.env_factory import EnvFactory
from muster.worker.service import CallCounter
from muster.worker.slot import Slot


class InlineManager(Manager):
    """Queues calls to its envs, and makes them in `receive`.

    The envs share the process's global generators, so an env that draws from one cannot replay an episode by its seed.
    Swapping the states around each call mends that but is slow, so it is done only for those given to `separate`.
    """

    def __init__(self, factory: EnvFactory, counter: CallCounter) -> None:
        self.current = 0
        self._factory, self._counter = factory, counter
        self._envs: dict[int, Adapter] = {}
        self._calls: deque[tuple[int, Callable[[Any], Reply], Any, bool]] = deque()
        """Each call's env, function and argument, and whether it is a step."""
        self._separate: set[str] = set()
        self._states: dict[int, States] = {}

    def start(self, env: int, slot: Slot, build_seed: int) -> None:
        def build(slot: Slot) -> Started:
            adapter = build_adapter(self._factory, slot, build_seed)
            if any(adapter.env is other.env for other in self._envs.values()):
                raise ConfigError("env.factory gave the same object twice. It must build a new env on each call.")
            self._envs[env] = adapter
            self._counter.resets += 1
            return adapter.start()

        self._calls.append((env, build, slot, False))

    def reset(self, env: int, seed: int | None, controls: Controls) -> None:
        def reset(adapter: Adapter) -> Outcome:
            if seed is not None:
                seed_generators(seed, self._separate)
            self._counter.resets += 1
            return adapter.reset(seed, controls)

        self._calls.append((env, reset, self._envs[env], False))

    def step(self, envs: Sequence[int], actions: Sequence[Any]) -> None:
        pairs = zip(envs, actions, strict=True)
        self._calls.extend([(env, self._envs[env].step, action, True) for env, action in pairs])

    def receive(self, seconds: float) -> list[tuple[int, Reply]]:
        replies, calls, deadline = [], self._calls, time.monotonic() + seconds
        shared = get_states(self._separate)
        while calls:
            env, call, argument, is_step = calls.popleft()
            self._counter.steps += is_step
            self.current = env
            if shared:
                set_states(self._states.get(env, {}))
            try:
                reply = call(argument)
            except (Exception, SystemExit) as error:
                reply = Crash.of(error)
            if shared:
                self._states[env] = get_states(self._separate)
            replies.append((env, reply))
            if time.monotonic() > deadline:
                break
        set_states(shared)
        return replies

    def separate(self, generators: set[str]) -> bool:
        were_shared = not generators <= self._separate
        self._separate |= generators
        return were_shared

    def stop(self, env: int) -> None:
        if (adapter := self._envs.pop(env, None)) is not None:
            with suppress(Exception):  # it has failed already, or the run is over
                adapter.close()

    def close(self) -> None:
        for env in list(self._envs):
            self.stop(env)
