"""Swings the pendulum up without seeing its velocity, which the memory has to infer."""

config = dict(
    env=dict(id="Pendulum-v1"),
    policy=dict(
        type="efficient_sac",
        preprocess=[dict(type="select", indices=[0, 1])],
        model=dict(recurrent=dict()),
        eval=dict(episodes=20, every_steps=2500),
    ),
    stop=dict(eval_return=-180, env_steps=30_000),
)
