"""PPO teaches the hopper to hop. Needs the mujoco extra."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="Hopper-v5"),
    policy=dict(
        type="ppo",
        gamma=0.99,  # with a longer horizon, it settles for standing still
        preprocess=[dict(type="normalize")],
        collect=dict(steps=2048, initial_std=1.0),
        learn=dict(
            epochs=10,
            batch_size=256,
            recompute_advantages=True,
            learning_rate=dict(start=7e-4, end=0, env_steps=1_000_000),
        ),
        eval=dict(episodes=6, every_steps=50_000),
    ),
    stop=dict(eval_return=2700, env_steps=1_000_000),
    system=dict(collectors=1, envs_per_collector=8),
)
