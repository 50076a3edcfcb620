"""Parks highway-env's car, with hindsight and nothing tuned. It needs `pip install highway-env`."""

config = dict(
    env=dict(id="highway_env:parking-v0", info_keys=["is_success"]),
    policy=dict(
        type="efficient_sac",
        learn=dict(replay=dict(hindsight=True)),
        eval=dict(episodes=20, score="eval_final/is_success"),
    ),
    stop=dict(eval_score=1, env_steps=50_000),
)
