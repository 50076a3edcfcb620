"""Self-play on Kuhn poker, whose best strategy is mixed. It needs the `openspiel` extra.

Take `final.safetensors`: what wins most from random play is not what is hardest to exploit.
"""

from muster.configs._openspiel import Game

STEPS = 800_000

config = dict(
    env=dict(factory=Game, kwargs=dict(name="kuhn_poker")),
    policy=dict(
        type="ppo",
        gamma=1,
        max_lag=0,  # with lag, the strategies circle around the equilibrium
        model=dict(hidden=[128, 128], activation="relu"),
        collect=dict(steps=2400),
        learn=dict(
            epochs=2,
            batch_size=600,
            gae_lambda=1,
            magnet_weight=0,
            learning_rate=dict(start=1e-3, end=0, env_steps=STEPS),
            entropy_weight=dict(start=0.2, end=0.1, env_steps=STEPS),
        ),
        eval=dict(every_steps=STEPS // 10),
    ),
    league=dict(latest_share=0.95, add_every_steps=STEPS // 40),
    system=dict(envs_per_collector=256),
    stop=dict(env_steps=STEPS),
)
