"""PPO lands the lander. Needs the box2d extra."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="LunarLander-v3"),
    policy=dict(
        type="ppo",
        gamma=0.999,
        preprocess=[dict(type="normalize")],
        collect=dict(steps=4096),
        learn=dict(
            epochs=6,
            batch_size=512,
            gae_lambda=0.98,
            entropy_weight=0.005,
            learning_rate=dict(start=2e-3, end=0, env_steps=1_000_000),
        ),
        eval=dict(episodes=24, envs=24, every_steps=50_000),
    ),
    stop=dict(eval_return=250, env_steps=1_000_000),
    system=dict(collectors=1, envs_per_collector=32),
)
