"""Hindsight replay with SAC: an arm of two joints has to bring its tip to a point, and is told only if it is there."""

from typing import Any

import gymnasium
import numpy as np


class Reach(gymnasium.Env[Any, Any]):
    """An action turns the joints. An episode is a success if it ends with the tip within 0.05 of the goal."""

    point = gymnasium.spaces.Box(-1, 1, (2,))
    observation_space = gymnasium.spaces.Dict(observation=point, achieved_goal=point, desired_goal=point)
    action_space = point

    def compute_reward(self, achieved_goal: Any, desired_goal: Any, info: Any) -> Any:
        return (np.linalg.norm(achieved_goal - desired_goal, axis=-1) < 0.05) - 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.joints, target = self.np_random.uniform(-0.8, 0.8, (2, 2))
        self.goal = tip(target)
        return self.observe(), {}

    def step(self, action: Any) -> Any:
        self.joints = np.clip(self.joints + 0.1 * action, -1, 1)
        reward = self.compute_reward(tip(self.joints), self.goal, {})
        return self.observe(), reward, False, False, {"is_success": reward == 0}

    def observe(self) -> dict[str, Any]:
        return dict(observation=self.joints, achieved_goal=tip(self.joints), desired_goal=self.goal)


def tip(joints: Any) -> Any:
    """The shoulder turns a radian each way, and the elbow from 0.5 to 2.5. Each link is 0.5 long."""
    angles = np.cumsum(joints + np.array([0, 1.5]))
    return np.array([np.cos(angles).sum(), np.sin(angles).sum()], np.float32) / 2


config = dict(
    env=dict(factory=Reach, max_episode_steps=50, info_keys=["is_success"]),
    policy=dict(
        type="sac",
        gamma=0.95,
        preprocess=[dict(type="normalize")],
        model=dict(hidden=[64, 64]),
        collect=dict(steps=64),
        learn=dict(learning_rate=2e-3, target_rate=0.02, replay=dict(hindsight=True)),
        eval=dict(episodes=100, every_steps=2000, score="eval_final/is_success"),
    ),
    stop=dict(eval_score=1, env_steps=30_000),
)
