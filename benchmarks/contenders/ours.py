"""A workload on Muster, as real processes over HTTP and files. A further argument names a variant."""

import json
import sys
from pathlib import Path

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import COMPILING_ROUNDS, Workload
from muster.entry import train

VARIANTS = {
    "inline": {"env": {"manager": "inline"}},
    "compiled": {"policy": {"compile": True}},
    "1-collector": {},
    "1-thread": {"system": {"learner_threads": 1}},
}


def env_for(workload: Workload) -> dict:
    key = "id" if isinstance(workload.env, str) else "factory"
    return {key: workload.env, "manager": workload.manager}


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
    variant = sys.argv[4] if sys.argv[4:] else None
    untimed = COMPILING_ROUNDS if variant == "compiled" else 0
    collectors = 1 if variant == "1-collector" else workload.collectors
    config = dict(
        seed=seed,
        env=env_for(workload),
        policy=policy_for(workload),
        stop=dict(env_steps=(untimed + rounds + workload.normalize) * workload.round_steps),
        system=dict(collectors=collectors, envs_per_collector=workload.envs // collectors),
    )
    for section, changes in VARIANTS[variant].items() if variant else ():
        config[section] |= changes
    train(config, dir="run")
    rows = [json.loads(line) for line in Path("run", "metrics.jsonl").read_text().splitlines()]
    start = rows[untimed - 1] if untimed else dict(env_steps=workload.normalize * workload.round_steps)
    return Measured(
        **{name: rows[-1][name] - start.get(name, 0) for name in ("env_steps", "updates", "seconds")},
        curve=[(row["seconds"], row["episode_return"]) for row in rows if "episode_return" in row],
    )


if __name__ == "__main__":
    answer(measure)
