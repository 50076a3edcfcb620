"""TD3 swings the pendulum up."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="td3",
        gamma=0.98,
        model=dict(hidden=[64, 64]),
        learn=dict(batch_size=128, learning_rate=3e-3, updates_per_step=0.5, target_rate=0.02),
        eval=dict(episodes=30, every_steps=2_000),
    ),
    stop=dict(eval_return=-165, env_steps=20_000),
    system=dict(collectors=1, envs_per_collector=4),
)
