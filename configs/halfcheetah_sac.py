"""SAC on MuJoCo's HalfCheetah, tuned for few env steps. It needs the `mujoco` extra."""

config = dict(
    env=dict(id="HalfCheetah-v5"),
    policy=dict(
        type="sac",
        gamma=0.97,
        preprocess=[dict(type="normalize")],
        collect=dict(steps=128, warmup_steps=5000),
        learn=dict(learning_rate=1e-3, target_rate=0.01),
        eval=dict(episodes=4, every_steps=5000),
    ),
    system=dict(envs_per_collector=4),
    stop=dict(eval_return=5300, env_steps=100_000),
)
