"""DQN plays Pong from four bytes of its RAM, through an env class of the user's kind. Needs the atari extra."""

from typing import Any

import gymnasium
import numpy as np
from easydict import EasyDict

OPPONENT_Y, PADDLE_Y, BALL_X, BALL_Y = 21, 51, 49, 54
UP, DOWN = 2, 3


class PongPositions(gymnasium.Env[Any, Any]):
    observation_space = gymnasium.spaces.Box(0, 255, (4,))
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self) -> None:
        self.game = gymnasium.make("ale_py:ALE/Pong-v5", obs_type="ram")

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        ram, _ = self.game.reset(seed=seed)
        return self.positions(ram), {}

    def step(self, action: int) -> Any:
        ram, reward, terminated, truncated, _ = self.game.step((UP, DOWN)[action])
        return self.positions(ram), reward, terminated, truncated, {}

    def close(self) -> None:
        self.game.close()

    def positions(self, ram: Any) -> Any:
        return ram[[OPPONENT_Y, PADDLE_Y, BALL_X, BALL_Y]].astype(np.float32)


config = EasyDict(
    env=dict(factory=PongPositions, max_episode_steps=10_000),
    policy=dict(
        type="dqn",
        gamma=0.98,
        # Rescaled by the bounds, a step's change is a few hundredths. Normalizing gives it an equal voice.
        preprocess=[dict(type="delta", join=True), dict(type="rescale"), dict(type="normalize")],
        model=dict(hidden=[128, 128]),
        collect=dict(steps=512, warmup_steps=10_000, epsilon=dict(start=1, end=0.02, env_steps=100_000)),
        learn=dict(updates_per_step=0.125, batch_size=128, learning_rate=5e-4, n_step=5, replay=dict(size=300_000)),
        eval=dict(episodes=4, every_steps=100_000),
    ),
    stop=dict(eval_return=-8, env_steps=2_000_000),
    system=dict(collectors=1, envs_per_collector=4),
)
