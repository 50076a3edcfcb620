"""A sparse reward, with nothing tuned: every push costs, and only the top of the mountain pays."""

config = dict(
    env=dict(id="MountainCarContinuous-v0"),
    policy=dict(type="efficient_sac", eval=dict(every_steps=2500)),
    stop=dict(eval_return=92, env_steps=30_000),
)
