"""Evolution strategies balance the pole with a linear policy."""

from easydict import EasyDict

config = EasyDict(
    env=dict(id="CartPole-v1"),
    policy=dict(type="es", preprocess=[dict(type="normalize")], eval=dict(episodes=20, every_steps=10_000)),
    stop=dict(eval_return=499, env_steps=480_000),  # the generation that crosses a budget is finished
    system=dict(collectors=2, envs_per_collector=16),
)
