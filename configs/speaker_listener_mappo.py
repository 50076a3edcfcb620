"""MAPPO with two groups: one tells the other where to go. It needs the `pettingzoo` extra."""

from mpe2 import simple_speaker_listener_v4

config = dict(
    env=dict(factory=simple_speaker_listener_v4.parallel_env),
    policy=dict(
        type="ppo",
        gamma=0.9,
        preprocess=[dict(type="normalize")],
        model=dict(central_critic=True),
        collect=dict(steps=800),
        learn=dict(
            epochs=5,
            batch_size=200,
            gae_lambda=0.9,
            entropy_weight=0.01,
            learning_rate=dict(start=1e-3, end=1e-4, env_steps=2_000_000),
        ),
        eval=dict(episodes=100, every_steps=50_000),
    ),
    stop=dict(eval_return=-12, env_steps=2_000_000),
)
