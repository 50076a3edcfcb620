"""IMPALA balances the pole."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(type="impala", collect=dict(steps=512), eval=dict(episodes=20, every_steps=10_000)),
    stop=dict(eval_return=497, env_steps=1_000_000),
    system=dict(collectors=2, envs_per_collector=16),
)
