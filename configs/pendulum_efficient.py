"""Swings the pendulum up in a few thousand steps, with nothing tuned."""

config = dict(
    env=dict(id="Pendulum-v1"),
    policy=dict(type="efficient_sac", eval=dict(episodes=20, every_steps=1000)),
    stop=dict(env_steps=4000),
)
