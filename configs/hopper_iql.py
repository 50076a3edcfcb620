"""IQL learns to hop from the steps of a short SAC run. It needs the `mujoco` extra. First:

muster run hopper_sac --dir runs/hopper_sac
"""

config = dict(
    env=dict(id="Hopper-v5"),
    policy=dict(
        type="iql",
        experience=["runs/hopper_sac"],
        model=dict(hidden=[128, 128]),
        preprocess=[dict(type="normalize")],
        learn=dict(batch_size=128, learning_rate=1e-3, target_rate=0.02, n_step=3),
        eval=dict(episodes=4, every_steps=2000),
    ),
    system=dict(envs_per_collector=4),
    stop=dict(updates=6000),
)
