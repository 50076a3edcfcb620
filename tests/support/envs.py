"""Small envs whose every step can be checked. Nothing here imports torch."""

import random
import time

import gymnasium
import numpy as np
from gymnasium import spaces

UNBOUNDED = (-np.inf, np.inf)


class Counter(gymnasium.Env):
    """Observes [slot index, episode, t], and pays 1 a step. `lengths` are dealt out by slot index."""

    observation_space = spaces.Box(0, 1e6, (3,))

    def __init__(self, slot, lengths=(3,), truncates=False, actions=2, step_seconds=(0,)):
        self.action_space = spaces.Discrete(actions)
        self.index, self.episode, self.t = slot.index, -1, 0
        self.length = lengths[slot.index % len(lengths)]
        self.step_seconds = step_seconds[slot.index % len(step_seconds)]
        self.truncates = truncates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.episode, self.t = self.episode + 1, 0
        return self.observe(), {}

    def step(self, action):
        assert self.t < self.length, "stepped after the episode's end"
        if self.step_seconds:
            time.sleep(self.step_seconds)
        self.t += 1
        is_over = self.t == self.length
        return self.observe(), 1.0, is_over and not self.truncates, is_over and self.truncates, {}

    def observe(self):
        return np.array([self.index, self.episode, self.t], np.float32)


class Offset(gymnasium.Env):
    """Noise around a mean that depends on the slot index."""

    observation_space = spaces.Box(*UNBOUNDED, (2,), np.float64)
    action_space = spaces.Discrete(2)

    def __init__(self, slot, means=(0,), spread=1.0):
        self.mean, self.spread = means[slot.index % len(means)], spread

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.normal(self.mean, self.spread, 2), {}

    def step(self, action):
        return self.np_random.normal(self.mean, self.spread, 2), 0.0, self.np_random.random() < 0.1, False, {}


class Bandit(gymnasium.Env):
    """One-step episodes in any action space. `pay(action)` is the reward."""

    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space, pay, truncates=False):
        self.action_space, self.pay, self.truncates = action_space, pay, truncates

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        return np.ones(1, np.float32), self.pay(action), not self.truncates, self.truncates, {}


class Jitter(gymnasium.Wrapper):
    """Takes a time over each step that no seed decides."""

    def step(self, action):
        time.sleep(random.SystemRandom().expovariate(1000))
        return super().step(action)


def jittery_cartpole():
    return Jitter(gymnasium.make("CartPole-v1"))


class Global(gymnasium.Env):
    """Draws from the global generators, and seeds them as it is built."""

    observation_space, action_space = spaces.Box(0, 2, (1,), np.float64), spaces.Discrete(2)

    def __init__(self):
        np.random.seed(42)
        random.seed(42)

    def reset(self, *, seed=None, options=None):
        return [np.random.random() + random.random()], {}

    def step(self, action):
        return [0], np.random.random() + random.random(), np.random.random() < 0.2, False, {}


class Given:
    """One step, which returns what it was built with."""

    action_space = spaces.Discrete(3)

    def __init__(self, space=spaces.Box(0, 255, (2,), np.uint8), observation=(1, 2), reward=0.0, info=None):  # noqa: B008
        self.observation_space, self.result = space, (observation, reward, True, False, {} if info is None else info)

    def reset(self, seed=None):
        return np.zeros(self.observation_space.shape, self.observation_space.dtype), {}

    def step(self, action):
        return self.result


class Consuming(Given):
    def __init__(self, jobs):
        super().__init__(spaces.Discrete(9))
        self.jobs = jobs

    def reset(self, seed=None):
        return self.jobs["queue"].pop(), {}


class Tunable(gymnasium.Env):
    """Shows and pays the `level` that it had at its last reset. With `crash_at`, that step of each life fails."""

    observation_space, action_space = spaces.Box(-1e6, 1e6, (1,)), spaces.Discrete(2)
    level = 999

    def __init__(self, crash_at=None):
        self.steps, self.crash_at = 0, crash_at

    def reset(self, *, seed=None, options=None):
        self.shown = self.level
        return [self.shown], {}

    def step(self, action):
        self.steps += 1
        assert self.level == self.shown and self.steps != self.crash_at
        return [self.shown], self.shown, self.steps % 4 == 0, False, {}
