"""A2C is PPO with one unclipped gradient step on each batch, and no lag."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="ppo",
        max_lag=0,
        collect=dict(steps=256),
        learn=dict(epochs=1, batch_size=256, learning_rate=3e-3),
        eval=dict(episodes=20, every_steps=10_000),
    ),
    stop=dict(eval_return=495, env_steps=500_000),
)
