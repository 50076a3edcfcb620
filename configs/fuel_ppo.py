"""A task whose best return under a limit is known. `fuel_sac` and `fuel_dqn` train on it too."""

from typing import Any

import gymnasium
import numpy as np

STEPS, FUEL = 20, 2.5
OPTIMUM = (FUEL * STEPS / 3) ** 0.5
"""By Cauchy-Schwarz the best throttle is in proportion to the wind, whose mean square is 1/3. Full throttle gets 10."""


class Sailing(gymnasium.Env[Any, Any]):
    """Each step has a wind between 0 and 1. A throttle gains wind * throttle in distance, and burns its square."""

    observation_space = gymnasium.spaces.Box(-1, 1, (1,))
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def __init__(self, reward_unit: float = 1, cost_unit: float = 1) -> None:
        self.reward_unit, self.cost_unit = reward_unit, cost_unit

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.winds = list((self.np_random.permutation(STEPS) + self.np_random.random(STEPS)) / STEPS)
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        throttle = float(action[0])
        distance = self.winds.pop() * throttle
        info = {"fuel": throttle**2 * self.cost_unit}
        return self.observe(), distance * self.reward_unit, False, not self.winds, info

    def observe(self) -> Any:
        return np.array([2 * self.winds[-1] - 1 if self.winds else 0], np.float32)


config = dict(
    env=dict(factory=Sailing, max_episode_steps=STEPS),
    policy=dict(
        type="ppo",
        constraints=dict(fuel=FUEL),
        gamma=0.5,
        collect=dict(steps=1000),
        eval=dict(episodes=20, every_steps=2000),
    ),
    stop=dict(env_steps=100_000),
)
