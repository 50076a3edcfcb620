"""DQN lands the lander. Needs the box2d extra."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="LunarLander-v3"),
    policy=dict(
        type="dqn",
        gamma=0.995,
        model=dict(hidden=[128, 128]),
        collect=dict(steps=512, epsilon=dict(start=1, end=0.03, env_steps=30_000)),
        learn=dict(
            updates_per_step=0.125,
            batch_size=128,
            learning_rate=dict(start=1.5e-3, end=2e-4, env_steps=300_000),
            n_step=5,
            target_every_updates=100,
        ),
        eval=dict(episodes=24, envs=24, every_steps=20_000),
    ),
    stop=dict(eval_return=245, env_steps=300_000),
    system=dict(collectors=1, envs_per_collector=16),
)
