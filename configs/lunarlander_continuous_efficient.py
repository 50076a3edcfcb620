"""LunarLander with a throttle, in 25,000 steps, with nothing tuned. It needs the `box2d` extra."""

config = dict(
    env=dict(id="LunarLanderContinuous-v3"),
    policy=dict(type="efficient_sac", eval=dict(episodes=10, every_steps=2500)),
    stop=dict(eval_return=240, env_steps=25_000),
)
