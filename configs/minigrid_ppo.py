"""MiniGrid, without the text of its mission. It needs the `minigrid` extra."""

from gymnasium.wrappers import FilterObservation

config = dict(
    env=dict(id="minigrid:MiniGrid-Empty-Random-6x6-v0", wrappers=[lambda env: FilterObservation(env, ["image"])]),
    policy=dict(type="ppo", preprocess=[dict(type="normalize")], learn=dict(epochs=4, entropy_weight=0.01)),
    stop=dict(eval_return=0.95, env_steps=200_000),
)
