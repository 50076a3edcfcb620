"""LunarLander with Discrete actions, with nothing tuned. It needs the `box2d` extra."""

config = dict(
    env=dict(id="LunarLander-v3"),
    policy=dict(type="efficient_dqn", eval=dict(episodes=20)),
    stop=dict(eval_return=240, env_steps=100_000),
)
