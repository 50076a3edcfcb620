"""SAC on the task of `fuel_ppo`."""

from muster.configs.fuel_ppo import FUEL, STEPS, Sailing

config = dict(
    env=dict(factory=Sailing, max_episode_steps=STEPS),
    policy=dict(
        type="sac",
        constraints=dict(fuel=FUEL),
        gamma=0.5,
        model=dict(hidden=[32, 32]),
        learn=dict(batch_size=64, learning_rate=3e-3, updates_per_step=0.125),
        eval=dict(episodes=20, every_steps=2000),
    ),
    stop=dict(env_steps=60_000),
)
