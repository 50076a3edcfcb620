"""PPO plays Pong from pixels, with the Atari settings of the PPO paper. It needs the `atari` extra.

These settings have not been trained to a score here. A run of this length wants a GPU.
"""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="ALE/Pong-v5", atari=True),
    policy=dict(
        type="ppo",
        preprocess=[dict(type="stack", size=4)],
        reward_clip=[-1, 1],
        model=dict(hidden=[512], activation="relu", share_encoder=True),
        collect=dict(steps=1024),
        learn=dict(
            epochs=3,
            batch_size=256,
            learning_rate=dict(start=2.5e-4, end=0, env_steps=10_000_000),
            clip_ratio=dict(start=0.1, end=0, env_steps=10_000_000),
            entropy_weight=0.01,
        ),
        eval=dict(episodes=8, every_steps=250_000),
    ),
    stop=dict(eval_return=19, env_steps=10_000_000),
    system=dict(collectors=2, envs_per_collector=4, learner_device="auto"),
)
