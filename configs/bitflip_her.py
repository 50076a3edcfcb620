"""Hindsight replay with DQN. Random play reaches a goal of 15 bits about once in 2,000 episodes."""

from typing import Any

import gymnasium
import numpy as np


class BitFlip(gymnasium.Env[Any, Any]):
    """Each action flips one bit. Every step costs 1, until all bits are as in the goal."""

    def __init__(self, bits: int) -> None:
        row = gymnasium.spaces.MultiBinary(bits)
        self.observation_space = gymnasium.spaces.Dict(observation=row, achieved_goal=row, desired_goal=row)
        self.action_space, self.size = gymnasium.spaces.Discrete(bits), bits

    def compute_terminated(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (achieved_goal == desired_goal).all(-1)

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.bits, self.goal = self.np_random.integers(2, size=(2, self.size), dtype=np.int8)
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        self.bits[action] ^= 1
        is_success = self.compute_terminated(self.bits, self.goal, {})
        return self.observe(), is_success - 1.0, is_success, False, {"is_success": is_success}

    def observe(self) -> dict[str, Any]:
        return dict(observation=self.bits.copy(), achieved_goal=self.bits.copy(), desired_goal=self.goal)


config = dict(
    env=dict(factory=BitFlip, kwargs=dict(bits=15), max_episode_steps=15, info_keys=["is_success"]),
    policy=dict(
        type="dqn",
        gamma=0.9,
        model=dict(hidden=[256]),
        collect=dict(steps=256, epsilon=0.2),
        learn=dict(batch_size=128, replay=dict(hindsight=True)),
        eval=dict(episodes=100, every_steps=5000, score="eval_final/is_success"),
    ),
    stop=dict(eval_score=0.99, env_steps=100_000),
)
