"""DQN balances the pole."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="dqn",
        collect=dict(steps=256, epsilon=dict(start=1, end=0.04, env_steps=8_000)),
        model=dict(hidden=[128, 128]),
        learn=dict(updates_per_step=0.125, batch_size=128, learning_rate=2e-3, n_step=5, target_every_updates=25),
        eval=dict(episodes=20, every_steps=2_500),
    ),
    stop=dict(eval_return=497, env_steps=100_000),
    system=dict(collectors=1),
)
