"""Times one update of a learner, with drawing its minibatch: `python -m benchmarks.updates [ALGORITHM ...]`.

The ways to update take turns. Compiling is not timed. `variant` is a user's declared subclass, and `published` is
`efficient_sac` at the size of its paper, which is timed only if it is named.
"""

import argparse
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import gymnasium
import numpy as np
import torch

from benchmarks.contenders.ours import policy_for
from benchmarks.workloads import WORKLOADS
from muster.core.data.agents import GroupFragments
from muster.core.data.fragment import End, Fragment
from muster.core.data.spaces import UNNAMED, Spaces
from muster.core.protocol.messages import Lesson
from muster.core.protocol.pacing import Counters
from muster.core.system.memory import keep_freed_memory
from muster.learner.trainer import Trainer
from muster.policy import tapeable
from muster.policy.runtime.configured import BUILT_IN
from muster.policy.runtime.experiment import Experiment

EFFICIENT = dict(type="efficient_sac", collect=dict(warmup_steps=0))
PUBLISHED = EFFICIENT | dict(
    model=dict(hidden=[256] * 4, critic_hidden=[512] * 4), learn=dict(batch_size=256, bins=101, actor_every_updates=3)
)
POLICIES = {
    "dqn": ("CartPole-v1", policy_for(WORKLOADS["dqn-cartpole"])),
    "ppo": ("CartPole-v1", policy_for(WORKLOADS["ppo-cartpole"])),
    "sac": ("Pendulum-v1", policy_for(WORKLOADS["sac-pendulum"])),
    "efficient_sac": ("Pendulum-v1", EFFICIENT),
    "published": ("Pendulum-v1", PUBLISHED),
}
WAYS = {
    "plain": dict(tape=False),
    "taped": {},
    "variant": {},
    "bfloat16": dict(precision="bfloat16"),
    "compiled": dict(compile=True),
    "compiled-bfloat16": dict(compile=True, precision="bfloat16"),
}
VARIANT_TARGET, EFFICIENT_TARGET = 0.8, 1.5


def variant_of(algorithm: str) -> object:
    @tapeable
    class Variant(BUILT_IN[algorithm].learn):
        def update(self, *arguments: object) -> dict:
            metrics = super().update(*arguments)
            return metrics | {"total": sum(metrics.values())}

    return replace(BUILT_IN[algorithm], learn=Variant)


def learner(env_id: str, policy: dict, clock: Callable[[], float]) -> Callable[[], float]:
    """Return a function that learns a lesson of made-up steps, and returns the seconds for each of its updates."""
    env, experiment = gymnasium.make(env_id), Experiment.parse(dict(env=dict(id=env_id), policy=policy))
    trainer = Trainer(experiment, Spaces.of(env.observation_space, env.action_space, {}), torch.device("cpu"))
    steps, random, zero = experiment.policy.pacing.steps, np.random.default_rng(0), np.zeros(1, np.int64)
    env.action_space.seed(0)

    def learn() -> float:
        version = trainer.version + 1
        fragment = Fragment(
            observation={"observation": random.standard_normal((steps + 1, *env.observation_space.shape), np.float32)},
            action=np.array([env.action_space.sample() for _ in range(steps)]),
            reward=random.standard_normal(steps, np.float32),
            record={"log_prob": np.full(steps, -0.7, np.float32)} if "max_lag" in experiment.json["policy"] else {},
            length=zero + steps,
            end=np.array([End.CUT], np.int8),
            stream=zero + version,
            first_step=zero,
            version=zero,
            memory=np.zeros((1, 0), np.float32),
        )
        command = experiment.policy.command(Counters(version * steps, version, steps))
        lesson = Lesson.model_construct(version=version, env_steps=version * steps, seed=version, command=command)
        began = clock()
        updates, _ = trainer.learn(lesson, [GroupFragments(steps, {UNNAMED: fragment})])
        return (clock() - began) / updates

    return learn


def measure(algorithm: str, ways: list[str], turns: int, clock: Callable[[], float]) -> dict[str, float]:
    """Return each way's median seconds for an update."""
    env_id, policy = POLICIES[algorithm]
    own = {way: WAYS[way] | ({"type": variant_of(policy["type"])} if way == "variant" else {}) for way in ways}
    learners = {way: learner(env_id, policy | settings, clock) for way, settings in own.items()}
    for learn in learners.values():  # which records or compiles
        learn()
    found = [{way: turn(learn) for way, learn in learners.items()} for _ in range(turns)]
    return {way: statistics.median(each[way] for each in found) for way in ways}


def turn(learn: Callable[[], float]) -> float:
    """Return the median of several lessons in a row. The first finds the caches filled by another learner."""
    return statistics.median(learn() for _ in range(3))


def misses(algorithm: str, seconds: dict[str, float]) -> Iterator[str]:
    if {"taped", "variant"} <= seconds.keys() and seconds["taped"] / seconds["variant"] < VARIANT_TARGET:
        yield f"A variant of {algorithm} has under {VARIANT_TARGET} times the speed of the built-in."
    speed_up = seconds.get("plain", math.inf) / min(seconds.values())
    if algorithm == "efficient_sac" and speed_up < EFFICIENT_TARGET:
        yield f"efficient_sac has {speed_up:.2f} times the speed of plain torch, where it aims for {EFFICIENT_TARGET}."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(POLICIES)[:-1], help=", ".join(POLICIES))
    parser.add_argument("--ways", nargs="+", choices=list(WAYS), default=list(WAYS))
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--cpu-time", action="store_true", help="count this thread's time, on a busy machine")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    keep_freed_memory()  # as a worker does
    clock = time.thread_time if options.cpu_time else time.perf_counter
    print("| Microseconds |", *(f"{way} |" for way in options.ways))
    print("|---" * (len(options.ways) + 1) + "|")
    missed: list[str] = []
    for algorithm in options.algorithms:
        seconds = measure(algorithm, options.ways, options.turns, clock)
        print(f"| `{algorithm}` |", *(f"{1e6 * each:,.0f} |" for each in seconds.values()), flush=True)
        missed += misses(algorithm, seconds)
    print(*missed, sep="\n")


if __name__ == "__main__":
    main()
