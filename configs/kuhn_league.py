"""Self-play on Kuhn poker, whose best strategy is mixed. It needs the `openspiel` extra."""

from muster.configs._openspiel import Game

STEPS = 800_000

config = dict(
    env=dict(factory=Game, kwargs=dict(name="kuhn_poker")),
    policy=dict(
        type="ppo",
        learn=dict(learning_rate=dict(start=1e-3, end=0, env_steps=STEPS)),
        eval=dict(every_steps=STEPS // 10),
    ),
    league=dict(),
    system=dict(envs_per_collector=64),
    stop=dict(env_steps=STEPS),
)
