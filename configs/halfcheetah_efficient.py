"""HalfCheetah in 30,000 steps, with nothing tuned. It needs the `mujoco` extra."""

config = dict(
    env=dict(id="HalfCheetah-v5"),
    policy=dict(type="efficient_sac"),
    stop=dict(env_steps=30_000),
)
