"""Envs that need memory, masks or nested observations. Nothing here imports torch."""

import gymnasium
import numpy as np
from gymnasium import spaces

from tests.support.envs import Counter


class Cue(gymnasium.Env):
    """Shows a bit at t=0, and pays for repeating it at t=5. Each env's first episode starts late by its index."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, slot):
        self.delay = slot.index % 6

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit, self.t, self.delay = int(self.np_random.integers(2)), -self.delay, 0
        return self.observe(), {}

    def step(self, action):
        is_asked = self.t == 5
        self.t += 1
        return self.observe(), float(is_asked and action == self.bit), is_asked, False, {}

    def observe(self):
        return np.array([(2 * self.bit - 1) * (self.t == 0), self.t == 5], np.float32)


def stacked_deltas(history):
    """What `delta` with `join`, then a `stack` of 3, should make of an episode so far."""
    joined = [np.concatenate([now, now - history[max(t - 1, 0)]]) for t, now in enumerate(history)]
    return np.stack([joined[0], joined[0], *joined][-3:])


class Examiner(Counter):
    """Pays 1 for an action that equals `stacked_deltas` of its own episode, and 0 for any other."""

    def __init__(self, slot, **counter):
        super().__init__(slot, **counter)
        self.action_space = spaces.Box(-np.inf, np.inf, (3, 6))

    def reset(self, **options):
        observation, info = super().reset(**options)
        self.history = [observation]
        return observation, info

    def step(self, action):
        reward = float(np.array_equal(action, stacked_deltas(self.history)))
        observation, _, *rest = super().step(action)
        self.history.append(observation)
        return observation, reward, *rest


class Masked(gymnasium.Env):
    """One or two of five actions are legal, and no other is accepted. An episode's last mask is empty."""

    def __init__(self, mask_in, entries=None, stuck_at=4):
        self.mask_in, self.entries, self.stuck_at = mask_in, entries, stuck_at
        self.action_space = spaces.MultiDiscrete([5] * entries) if entries else spaces.Discrete(5)
        self.observation_space = spaces.Discrete(5)
        if mask_in == "observation":
            mask = spaces.Tuple([spaces.MultiBinary(5)] * entries) if entries else spaces.MultiBinary(5)
            self.observation_space = spaces.Dict(t=self.observation_space, action_mask=mask)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe()

    def step(self, action):
        assert all(mask[entry] for mask, entry in zip(self.masks, np.atleast_1d(action), strict=True)), "illegal"
        self.t += 1
        observation, info = self.observe()
        return observation, float(np.sum(action)), self.t == 4, False, info

    def observe(self):
        self.masks = np.zeros((self.entries or 1, 5), np.int8)
        for mask in self.masks:
            mask[self.np_random.integers(5, size=2)] = self.t != self.stuck_at
        mask = tuple(self.masks) if self.entries else self.masks[0]
        if self.mask_in == "info":
            return self.t, {"action_mask": mask}
        return {"t": self.t, "action_mask": mask}, {}


class Robot(gymnasium.Env):
    """Every kind of part, nested. Each follows from `clock`, which starts at a seeded value."""

    action_space = spaces.Discrete(3)
    observation_space = spaces.Dict(
        camera=spaces.Dict(left=spaces.Box(0, 255, (20, 24, 3), np.uint8)),
        body=spaces.Tuple([spaces.Box(0, 200, (2,)), spaces.Discrete(4, start=-1), spaces.MultiBinary(2)]),
        clock=spaces.Box(0, 200, (), np.float64),
        gears=spaces.MultiDiscrete([2, 3]),
        action_mask=spaces.MultiBinary(3),
    )

    def __init__(self, spoil=lambda observation: None):
        self.spoil = spoil

    @staticmethod
    def observation_at(n):
        return dict(
            camera=dict(left=((np.arange(20 * 24 * 3) + n) % 256).astype(np.uint8).reshape(20, 24, 3)),
            body=(np.array([n, n / 3], np.float32), n % 4 - 1, np.array([n % 2, 1], np.int8)),
            clock=n + 1e-12,
            gears=np.array([n % 2, n % 3]),
            action_mask=(np.arange(3) != n % 3).astype(np.int8),
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.n = int(self.np_random.integers(100))
        self.end = self.n + int(self.np_random.integers(3, 12))
        return self.observation_at(self.n), {}

    def step(self, action):
        assert action != self.n % 3, "illegal"
        self.n += 1
        observation = self.observation_at(self.n)
        self.spoil(observation)
        return observation, float(action * self.n), self.n == self.end, False, {}
