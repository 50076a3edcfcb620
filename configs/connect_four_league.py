"""Self-play on Connect Four, scored against random play and a search. It needs the `openspiel` extra."""

from muster.configs._openspiel import Game, minimax

STEPS = 5_000_000

config = dict(
    env=dict(factory=Game, kwargs=dict(name="connect_four(egocentric_obs_tensor=True)")),
    policy=dict(
        type="ppo",
        gamma=0.98,
        model=dict(hidden=[256, 256], activation="relu", share_encoder=True),
        collect=dict(steps=8192),
        learn=dict(
            epochs=2,
            batch_size=1024,
            gae_lambda=0.7,
            magnet_weight=0,
            learning_rate=dict(start=2e-3, end=0, env_steps=STEPS),
            entropy_weight=dict(start=0.08, end=0.02, env_steps=STEPS),
        ),
        eval=dict(sample=False, opponents=["random", minimax], every_steps=500_000, score="eval_points"),
    ),
    league=dict(add_every_steps=100_000),
    system=dict(envs_per_collector=256),
    stop=dict(env_steps=STEPS),
)
