"""Self-play on PettingZoo's tic-tac-toe. It needs the `pettingzoo` extra."""

from pettingzoo.classic.tictactoe import tictactoe

config = dict(
    env=dict(factory=tictactoe.raw_env),
    policy=dict(
        type="ppo",
        gamma=1,
        model=dict(hidden=[128, 128], activation="relu"),
        collect=dict(steps=4096),
        learn=dict(
            epochs=4,
            batch_size=512,
            gae_lambda=0.5,
            magnet_weight=0,
            learning_rate=dict(start=2e-3, end=2e-4, env_steps=600_000),
            entropy_weight=dict(start=0.4, end=0.15, env_steps=600_000),
        ),
        eval=dict(sample=False, opponents=["random"], every_steps=50_000, score="-eval_losses"),
    ),
    league=dict(opponents=["random"]),
    system=dict(envs_per_collector=128),
    stop=dict(env_steps=600_000),
)
