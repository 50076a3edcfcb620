"""A sparse task that PPO learns only with a curriculum. `--set env.controls=None` shows it failing."""

from typing import Any

import gymnasium

LENGTH = 30


class Corridor(gymnasium.Env[Any, Any]):
    """Each cell has three doors. The right one leads on, the others end the episode, and only the last pays."""

    observation_space = gymnasium.spaces.Discrete(LENGTH + 1)
    action_space = gymnasium.spaces.Discrete(3)
    distance = LENGTH
    """How many cells from the goal an episode starts."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict[str, Any]]:
        super().reset(seed=seed)
        self.left = self.distance
        return self.left, {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict[str, Any]]:
        is_right = action == self.left**3 % 31 % 3
        self.left -= is_right
        return self.left, float(self.left == 0), not is_right or self.left == 0, False, {}


def curriculum(progress: Any) -> dict[str, int]:
    """Start one cell further back whenever most episodes at the present distance succeed."""
    distance, row = progress.controls.get("distance", 1), progress.learn or {}
    is_learned = row.get("controls/distance") == distance and row.get("episode_return", 0) > 0.6
    return {"distance": min(LENGTH, distance + is_learned)}


config = dict(
    env=dict(factory=Corridor, controls=curriculum, eval_controls=dict(distance=LENGTH), max_episode_steps=LENGTH),
    policy=dict(type="ppo", collect=dict(steps=1024), learn=dict(epochs=4, learning_rate=1e-3, entropy_weight=0.01)),
    stop=dict(eval_return=1, env_steps=500_000),
)
