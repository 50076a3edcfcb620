"""PPO with an LSTM each for actor and critic swings the pendulum up, on ten envs that each have a process.

For a budget in episodes instead, run it with `--set "stop=dict(episodes=300)"`.
"""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="Pendulum-v1", manager="process"),
    policy=dict(
        type="ppo",
        gamma=0.98,
        preprocess=[dict(type="normalize")],
        model=dict(hidden=[64], recurrent=dict(type="lstm", size=64, sequence_length=8), head_hidden=[64]),
        collect=dict(steps=2000),
        learn=dict(
            epochs=10,
            batch_size=250,
            learning_rate=dict(start=1e-3, end=0, env_steps=160_000),
            entropy_weight=0.01,
        ),
        eval=dict(episodes=50, every_steps=16_000),
    ),
    stop=dict(eval_return=-175, env_steps=160_000),
    system=dict(collectors=1, envs_per_collector=10),
)
