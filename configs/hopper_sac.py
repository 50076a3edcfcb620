"""SAC takes Hopper's first hops, and leaves its steps for `hopper_iql`. It needs the `mujoco` extra."""

config = dict(
    env=dict(id="Hopper-v5"),
    policy=dict(
        type="sac",
        model=dict(hidden=[128, 128]),
        preprocess=[dict(type="normalize")],
        collect=dict(steps=128, warmup_steps=2000),
        learn=dict(batch_size=128, learning_rate=1e-3, updates_per_step=0.5, target_rate=0.01, n_step=3),
        eval=dict(episodes=4, every_steps=5000),
    ),
    system=dict(collectors=1, envs_per_collector=4),
    stop=dict(env_steps=20_000),
)
