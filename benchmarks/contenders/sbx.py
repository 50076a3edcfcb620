"""A workload on SBX, which is Stable-Baselines3 on JAX. A further argument is `1-core`."""

import os
import sys
import time

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import Workload

_COMPILING_ROUNDS = 3


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    if "1-core" in sys.argv and hasattr(os, "sched_setaffinity"):  # before JAX counts the cores
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import sbx

    from benchmarks.contenders.baselines import Curve, build

    model = build(sbx, workload, seed)

    def updates() -> int:
        return int(getattr(model.policy, "actor_state" if workload.algorithm == "ppo" else "qf_state").step)

    model.learn(_COMPILING_ROUNDS * workload.round_steps)
    if workload.algorithm == "dqn":  # two calls that its first rounds may not have made
        model.predict(model.env.reset(), deterministic=True)
        model.soft_update(model.tau, model.policy.qf_state)
    before = updates()

    model.learn(rounds * workload.round_steps, curve := Curve())

    taken = updates() - before
    return Measured(model.num_timesteps, taken, time.perf_counter() - curve.started, curve.points)


if __name__ == "__main__":
    answer(measure)
