"""SAC swings the pendulum up in 500 steps of its own, after those of a TD3 run. First:

muster run pendulum_td3 --dir runs/pendulum_td3 --set "stop=dict(env_steps=10_000)"
"""

config = dict(
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="sac",
        experience=["runs/pendulum_td3"],
        gamma=0.98,
        model=dict(hidden=[64, 64]),
        learn=dict(batch_size=128, learning_rate=3e-3, target_rate=0.02, initial_updates=5000),
        eval=dict(episodes=30, every_steps=250),
    ),
    stop=dict(env_steps=500),
    system=dict(collectors=1, envs_per_collector=1),
)
