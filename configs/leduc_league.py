"""Self-play on Leduc poker, whose best strategy is mixed. It needs the `openspiel` extra."""

from muster.configs._openspiel import Game

STEPS = 6_000_000

config = dict(
    env=dict(factory=Game, kwargs=dict(name="leduc_poker")),
    policy=dict(
        type="ppo",
        gamma=1,
        max_lag=0,  # with lag, the strategies circle around the equilibrium
        model=dict(hidden=[128, 128], activation="relu"),
        collect=dict(steps=4800),
        learn=dict(
            epochs=1,
            batch_size=600,
            gae_lambda=0.5,
            magnet_weight=0,
            adam_betas=[0, 0.999],  # and likewise with momentum
            learning_rate=dict(start=2e-3, end=0, env_steps=STEPS),
            entropy_weight=dict(start=0.25, end=0.15, env_steps=STEPS),
        ),
        eval=dict(every_steps=STEPS // 10),
    ),
    league=dict(latest_share=0.95, add_every_steps=STEPS // 40),
    system=dict(envs_per_collector=256),
    stop=dict(env_steps=STEPS),
)
