"""A workload on Muster, as real processes over HTTP and files. A further argument replaces its env manager."""

import json
import sys
from pathlib import Path

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import Workload
from muster.entry import train


def env_for(workload: Workload) -> dict:
    key = "id" if isinstance(workload.env, str) else "factory"
    return {key: workload.env, "manager": sys.argv[4] if sys.argv[4:] else workload.manager}


def policy_for(workload: Workload) -> dict:
    model, collect = dict(hidden=[workload.width] * 2), dict(steps=workload.round_steps)
    learn = dict(batch_size=workload.batch_size)
    policy = dict(type=workload.algorithm, model=model, collect=collect, learn=learn, eval=dict(every_steps=None))
    if workload.algorithm == "ppo":
        learn["epochs"] = workload.epochs
    else:
        collect["warmup_steps"] = 0
        learn["updates_per_step"] = workload.round_updates / workload.round_steps
    if workload.algorithm == "dqn":  # Stable-Baselines3 has neither
        model["dueling"] = learn["double"] = False
    if workload.has_pixels:
        model |= dict(hidden=[workload.width], activation="relu", share_encoder=True)
        return policy | dict(preprocess=[dict(type="stack", size=4)])
    return policy | dict(preprocess=[dict(type="normalize")] * workload.normalize)


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    """With normalization, the first batch only fits the statistics. Its time counts, and its steps do not."""
    summary = train(
        dict(
            seed=seed,
            env=env_for(workload),
            policy=policy_for(workload),
            stop=dict(env_steps=(rounds + workload.normalize) * workload.round_steps),
            system=dict(collectors=1, envs_per_collector=workload.envs),
        ),
        dir="run",
    )
    rows = [json.loads(line) for line in Path("run", "metrics.jsonl").read_text().splitlines()]
    return Measured(
        env_steps=summary["env_steps"] - workload.normalize * workload.round_steps,
        updates=summary["updates"],
        seconds=summary["env_steps"] / summary["steps_per_second"],
        curve=[(row["seconds"], row["episode_return"]) for row in rows if "episode_return" in row],
    )


if __name__ == "__main__":
    answer(measure)
