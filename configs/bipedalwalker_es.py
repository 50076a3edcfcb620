"""Evolution strategies teach the biped to walk with a linear policy. Needs the box2d extra."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="BipedalWalker-v3"),
    policy=dict(
        type="es",
        preprocess=[dict(type="normalize", variance_floor=0.01)],
        collect=dict(population=32, sigma=0.1, max_episode_steps=400),
        learn=dict(learning_rate=0.2, elite_share=0.5),
        eval=dict(episodes=12, envs=12, every_steps=60_000),
    ),
    stop=dict(eval_return=250, env_steps=2_980_000),  # the generation that crosses a budget is finished
    system=dict(collectors=2, envs_per_collector=16),
)
