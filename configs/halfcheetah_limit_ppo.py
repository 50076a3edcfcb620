"""PPO teaches the cheetah to run under a speed limit, which 25 of an episode's 1,000 steps may break. Needs mujoco."""

from typing import Any

import gymnasium

SPEED_LIMIT = 3.2


class Speeding(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Adds `info["cost"]`, which is 1 for a step over the speed limit."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, info | {"cost": float(info["x_velocity"] > SPEED_LIMIT)}


config = dict(
    env=dict(id="HalfCheetah-v5", wrappers=[Speeding]),
    policy=dict(
        type="ppo",
        constraints=dict(cost=25),
        gamma=0.98,
        preprocess=[dict(type="normalize")],
        model=dict(hidden=[128, 128], activation="relu"),
        collect=dict(steps=2048, initial_std=0.25),
        learn=dict(
            epochs=10,
            batch_size=256,
            gae_lambda=0.92,
            recompute_advantages=True,
            learning_rate=dict(start=6e-4, end=0, env_steps=1_000_000),
        ),
        eval=dict(episodes=10, every_steps=50_000),
    ),
    stop=dict(eval_return=2700, env_steps=1_000_000),
    system=dict(collectors=1, envs_per_collector=16),
)
