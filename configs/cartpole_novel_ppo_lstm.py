"""PPO balances the pole without seeing a velocity, so its LSTM has to infer them."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(
        type="ppo",
        gamma=0.98,
        preprocess=[dict(type="select", indices=[0, 2]), dict(type="normalize")],  # the position and the angle
        model=dict(
            hidden=[64], recurrent=dict(type="lstm", size=64, sequence_length=8), head_hidden=[64], activation="relu"
        ),
        collect=dict(steps=512),
        learn=dict(
            epochs=10,
            batch_size=256,
            gae_lambda=0.9,
            learning_rate=dict(start=1e-3, end=0, env_steps=200_000),
        ),
        eval=dict(episodes=30, envs=30, every_steps=8_000),
    ),
    stop=dict(eval_return=498, env_steps=200_000),
    system=dict(collectors=1, envs_per_collector=16),
)
