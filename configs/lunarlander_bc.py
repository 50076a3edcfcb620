"""Clones Gymnasium's scripted lander. It needs the `box2d` and `minari` extras, and `minari[create]`.

`python -m muster.configs.lunarlander_bc` records its 100 episodes.
"""

DATASET = "lunarlander/scripted-v0"

config = dict(
    env=dict(id="LunarLander-v3"),
    policy=dict(type="bc", demonstrations=DATASET, preprocess=[dict(type="normalize")]),
    stop=dict(updates=5000),
)

if __name__ == "__main__":
    import gymnasium
    import minari
    from gymnasium.envs.box2d.lunar_lander import heuristic

    env = minari.DataCollector(gymnasium.make("LunarLander-v3"))
    for seed in range(1000, 1100):
        observation, is_over = env.reset(seed=seed)[0], False
        while not is_over:
            observation, _, terminated, truncated, _ = env.step(heuristic(env, observation))
            is_over = terminated or truncated
    env.create_dataset(DATASET, algorithm_name="Gymnasium's heuristic")
