"""IQL lands the lander from the steps of a DQN run. It needs the `box2d` extra. First:

muster run lunarlander_dqn --dir runs/lunarlander_dqn
"""

config = dict(
    env=dict(id="LunarLander-v3"),
    policy=dict(
        type="iql",
        experience=["runs/lunarlander_dqn"],
        gamma=0.995,
        model=dict(hidden=[128, 128]),
        preprocess=[dict(type="normalize")],
        learn=dict(
            batch_size=128, learning_rate=dict(start=1.5e-3, end=0, env_steps=15_000), target_rate=0.02, n_step=5
        ),
        eval=dict(episodes=16, every_steps=5000),
    ),
    system=dict(envs_per_collector=16),
    stop=dict(updates=15_000),
)
