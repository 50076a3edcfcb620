"""IQL swings the pendulum up from the steps of a SAC run, with no env. First:

muster run pendulum_sac --dir runs/pendulum_sac --set "stop=dict(env_steps=15_000)"
"""

config = dict(
    policy=dict(
        type="iql",
        experience=["runs/pendulum_sac"],
        gamma=0.98,
        model=dict(hidden=[64, 64]),
        learn=dict(batch_size=128, learning_rate=dict(start=3e-3, end=0, env_steps=15_000), target_rate=0.02),
    ),
    stop=dict(updates=15_000),
)
