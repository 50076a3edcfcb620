"""A workload on SBX, which is Stable-Baselines3 on JAX. A further argument is `1-core`.

`solve ALGORITHM SECONDS` runs `solve-hopper` for at most that long.
"""

import json
import os
import sys
import time
from pathlib import Path

from benchmarks.contenders.report import RESULT_FILE, Measured, answer
from benchmarks.workloads import COMPILING_ROUNDS, HOPPER_EPISODES, HOPPER_RETURN, Workload

_CHECK_STEPS = 2500


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    if "1-core" in sys.argv and hasattr(os, "sched_setaffinity"):  # before JAX counts the cores
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    import sbx

    from benchmarks.contenders.baselines import Curve, build

    model = build(sbx, workload, seed)

    def updates() -> int:
        return int(getattr(model.policy, "actor_state" if workload.algorithm == "ppo" else "qf_state").step)

    model.learn(COMPILING_ROUNDS * workload.round_steps)
    if workload.algorithm == "dqn":  # two calls that its first rounds may not have made
        model.predict(model.env.reset(), deterministic=True)
        model.soft_update(model.tau, model.policy.qf_state)
    before = updates()

    model.learn(rounds * workload.round_steps, curve := Curve())

    taken = updates() - before
    return Measured(model.num_timesteps, taken, time.perf_counter() - curve.started, curve.points)


def solve(algorithm: str, seconds: float) -> None:
    """Train on Hopper at the algorithm's defaults. Answer the env steps, and the best evaluation."""
    deadline = time.perf_counter() + seconds
    import sbx
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model, envs = getattr(sbx, algorithm)("MlpPolicy", "Hopper-v5", seed=0), make_vec_env("Hopper-v5", seed=1000)
    best = -float("inf")
    while best < HOPPER_RETURN and time.perf_counter() < deadline:
        model.learn(_CHECK_STEPS, lambda *_: time.perf_counter() < deadline, reset_num_timesteps=False)
        best = max(best, float(evaluate_policy(model, envs, HOPPER_EPISODES)[0]))
    Path(RESULT_FILE).write_text(json.dumps({"env_steps": model.num_timesteps, "score": round(best)}))


if __name__ == "__main__":
    if sys.argv[1] == "solve":
        solve(sys.argv[2], float(sys.argv[3]))
    else:
        answer(measure)
