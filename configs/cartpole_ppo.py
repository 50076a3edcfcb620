"""PPO balances the pole."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="ppo",
        collect=dict(steps=512),
        learn=dict(
            epochs=10,
            batch_size=256,
            learning_rate=dict(start=2e-3, end=0, env_steps=100_000),
        ),
        eval=dict(episodes=20, every_steps=5_000),
    ),
    stop=dict(eval_return=495, env_steps=100_000),
    system=dict(collectors=2, envs_per_collector=8),
)
