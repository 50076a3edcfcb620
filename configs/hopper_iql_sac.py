"""SAC goes on from an IQL policy and the steps that it learned from. It needs the `mujoco` extra. First:

muster run hopper_sac --dir runs/hopper_sac
muster run hopper_iql --dir runs/hopper_iql
"""

config = dict(
    env=dict(id="Hopper-v5"),
    policy=dict(
        type="sac",
        init_from="runs/hopper_iql",
        experience=["runs/hopper_sac"],
        model=dict(hidden=[128, 128]),
        preprocess=[dict(type="normalize")],
        collect=dict(steps=125),
        learn=dict(batch_size=128, target_rate=0.01, n_step=3),
        eval=dict(episodes=4, every_steps=250),
    ),
    system=dict(collectors=1, envs_per_collector=4),
    stop=dict(env_steps=7000),
)
