"""Hopper in 30,000 steps, with nothing tuned. It needs the `mujoco` extra."""

config = dict(
    env=dict(id="Hopper-v5"),
    policy=dict(type="efficient_sac", eval=dict(every_steps=2500)),
    stop=dict(env_steps=30_000),
)
