"""PPO swings the pendulum up."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="ppo",
        gamma=0.95,
        preprocess=[dict(type="normalize")],
        collect=dict(steps=2048),
        learn=dict(epochs=10, batch_size=256, learning_rate=dict(start=2e-3, end=0, env_steps=200_000)),
        eval=dict(episodes=20, every_steps=20_000),
    ),
    stop=dict(env_steps=200_000),
)
