# Trial 0 of 2 won, with eval_return 9: a maximum over noise.

config = dict(
    name="sweep",
    env=dict(id="CartPole-v1", max_episode_steps=20),
    policy=dict(
        type="ppo",
        collect=dict(steps=16),
        learn=dict(epochs=2),
        model=dict(hidden=[4]),
        eval=dict(episodes=2, every_steps=32),
        gamma=0.95,
    ),
    system=dict(collectors=1, envs_per_collector=2),
    stop=dict(env_steps=32),
)
