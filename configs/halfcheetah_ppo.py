"""PPO teaches the cheetah to run. Needs the mujoco extra."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="HalfCheetah-v5"),
    policy=dict(
        type="ppo",
        gamma=0.98,
        preprocess=[dict(type="normalize")],
        model=dict(hidden=[128, 128], activation="relu"),
        collect=dict(steps=2048, initial_std=0.25),
        learn=dict(
            epochs=10,
            batch_size=256,
            gae_lambda=0.92,
            recompute_advantages=True,
            learning_rate=dict(start=6e-4, end=0, env_steps=1_000_000),
        ),
        eval=dict(episodes=4, every_steps=50_000),
    ),
    stop=dict(eval_return=4400, env_steps=1_000_000),
    system=dict(collectors=1, envs_per_collector=16),
)
