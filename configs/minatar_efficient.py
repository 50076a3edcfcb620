"""MinAtar's Breakout, with nothing tuned. It needs `pip install minatar`."""

config = dict(
    env=dict(factory="minatar.gym:BaseEnv", kwargs=dict(game="breakout", use_minimal_action_set=True)),
    policy=dict(type="efficient_dqn", eval=dict(episodes=50, every_steps=10_000)),
    stop=dict(eval_return=10, env_steps=300_000),
)
