"""PPO on Pendulum at its defaults, and a search for better ones: `muster sweep pendulum_sweep`."""

config = dict(
    env=dict(id="Pendulum-v1"),
    policy=dict(type="ppo"),
    stop=dict(env_steps=100_000),
    sweep=dict(
        trials=24,
        space={
            "policy.learn.learning_rate": dict(low=1e-5, high=1e-2, log=True),
            "policy.gamma": [0.9, 0.95, 0.99],
            "policy.learn.gae_lambda": dict(low=0.8, high=1),
            "policy.learn.epochs": dict(low=2, high=20),
        },
    ),
)
