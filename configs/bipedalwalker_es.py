"""Evolution strategies teach the biped to walk with a linear policy. Needs the box2d and envpool extras."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="BipedalWalker-v3", manager="envpool"),  # evaluation plays Gymnasium's
    policy=dict(
        type="es",
        preprocess=[dict(type="normalize", variance_floor=0.01)],
        collect=dict(
            population=32,
            sigma=0.1,
            max_episode_steps=dict(start=150, end=800, env_steps=1_200_000),  # long ones at first teach it to stand
        ),
        learn=dict(learning_rate=dict(start=0.2, end=0.06, env_steps=1_200_000), elite_share=0.5),
        eval=dict(episodes=16, envs=16, every_steps=200_000),
    ),
    stop=dict(eval_return=240, env_steps=2_970_000),  # the generation that crosses a budget is finished
    system=dict(collectors=1, envs_per_collector=32),
)
