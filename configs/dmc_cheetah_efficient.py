"""DeepMind Control's cheetah, each action held for two steps. It needs `pip install dm_control shimmy`."""

import gymnasium

config = dict(
    env=dict(id="shimmy:dm_control/cheetah-run-v0", wrappers=[lambda env: gymnasium.wrappers.RepeatAction(env, 2)]),
    policy=dict(type="efficient_sac"),
    stop=dict(eval_return=450, env_steps=50_000),
)
