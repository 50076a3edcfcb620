"""DQN on the task of `fuel_ppo`, with eleven throttles."""

from muster.configs.fuel_ppo import FUEL, STEPS, Sailing

config = dict(
    env=dict(factory=Sailing, max_episode_steps=STEPS, discrete_actions=11),
    policy=dict(
        type="dqn",
        constraints=dict(fuel=FUEL),
        gamma=0.5,
        model=dict(hidden=[32, 32]),
        learn=dict(batch_size=64, learning_rate=dict(start=1e-3, end=1e-5, env_steps=60_000), updates_per_step=0.125),
        eval=dict(episodes=20, every_steps=2000),
    ),
    stop=dict(env_steps=60_000),
)
