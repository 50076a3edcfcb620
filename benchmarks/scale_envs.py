"""The envs of the scale benchmarks."""

import time
from typing import Any

import gymnasium
import numpy as np

SLEEP_SECONDS = 0.05
FRAME_SHAPE = (84, 84)


class Sleepy(gymnasium.Wrapper):
    """CartPole whose step sleeps."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))

    def step(self, action: Any) -> Any:
        time.sleep(SLEEP_SECONDS)
        return super().step(action)


class Static(gymnasium.Env):
    """Shows noise, in frames like Atari's. An episode lasts 200 steps on average."""

    observation_space = gymnasium.spaces.Box(0, 255, FRAME_SHAPE, np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        return self._frame(), {}

    def step(self, action: Any) -> Any:
        return self._frame(), 0.0, self.np_random.random() < 1 / 200, False, {}

    def _frame(self) -> Any:
        return self.np_random.integers(0, 256, FRAME_SHAPE, np.uint8)
