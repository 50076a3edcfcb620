"""PPO learns from pixels to catch a ball. One frame does not show where the ball is heading, so two are stacked."""

from typing import Any

import gymnasium
import numpy as np

CELLS, PIXELS = 12, 2


class Catch(gymnasium.Env[Any, Any]):
    """The ball falls a row a step, and bounces off the sides. The return is 1 if the paddle is under it at the end."""

    observation_space = gymnasium.spaces.Box(0, 255, (CELLS * PIXELS,) * 2, np.uint8)
    action_space = gymnasium.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.row, self.paddle = 0, CELLS // 2
        self.column, self.drift = int(self.np_random.integers(CELLS)), int(self.np_random.integers(-1, 2))
        return self._frame(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.paddle = min(max(self.paddle + int(action) - 1, 1), CELLS - 2)
        self.drift *= 1 if 0 <= self.column + self.drift < CELLS else -1
        self.row, self.column = self.row + 1, self.column + self.drift
        has_landed = self.row == CELLS - 1
        return self._frame(), float(has_landed and abs(self.column - self.paddle) <= 1), has_landed, False, {}

    def _frame(self) -> Any:
        cells = np.zeros((CELLS, CELLS), np.uint8)
        cells[-1, self.paddle - 1 : self.paddle + 2] = cells[self.row, self.column] = 255
        return cells.repeat(PIXELS, 0).repeat(PIXELS, 1)


config = dict(
    env=dict(factory=Catch, max_episode_steps=CELLS),
    policy=dict(
        type="ppo",
        preprocess=[dict(type="stack", size=2)],
        model=dict(hidden=[128], activation="relu", share_encoder=True),
        collect=dict(steps=1024),
        learn=dict(epochs=3, learning_rate=1e-3, entropy_weight=0.01),
        eval=dict(episodes=100),
    ),
    stop=dict(eval_return=0.99, env_steps=200_000),
    system=dict(envs_per_collector=16),
)
