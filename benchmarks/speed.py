"""Env steps per second while training, beside Stable-Baselines3 on the same cores.

python -m benchmarks.speed [WORKLOAD ...] [--repeats 3]

Run it on an idle machine. The two take turns, and the result is the median of the ratios.
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.workloads import BATCH_STEPS, ENVS, MINIBATCH_STEPS, WORKLOADS, Workload
from muster.entry import train


def time_muster(workload: Workload, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        summary = train(workload.muster_config(seed), dir=folder)
    assert summary["updates"] == workload.batches * workload.updates_per_batch, summary
    return summary["steps_per_second"]


def time_peer(workload: Workload, seed: int) -> float:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(1)  # its best, on two cores
    in_processes = workload.env.get("manager") == "process"
    envs = SubprocVecEnv([workload.make_env] * ENVS) if in_processes else DummyVecEnv([workload.make_env] * ENVS)
    model = PPO(
        "MlpPolicy",
        envs,
        n_steps=BATCH_STEPS // ENVS,
        batch_size=MINIBATCH_STEPS,
        n_epochs=workload.epochs,
        seed=seed,
        device="cpu",
    )
    envs.reset()  # as for Muster, starting the envs is not timed
    started = time.perf_counter()
    model.learn(workload.peer_batches * BATCH_STEPS)
    seconds = time.perf_counter() - started
    envs.close()
    updates = next(iter(model.policy.optimizer.state.values()))["step"]
    assert updates == workload.peer_batches * workload.updates_per_batch, updates
    return model.num_timesteps / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["ppo-cartpole"], help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        workload, pairs = WORKLOADS[name], []
        for seed in range(arguments.repeats):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                peer = pool.submit(time_peer, workload, seed).result()
            pairs.append((time_muster(workload, seed), peer))
            print(f"{name}, seed {seed}: Muster {pairs[-1][0]:,.0f} steps/s, SB3 {peer:,.0f}", flush=True)
        ours, theirs = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(mine / peer for mine, peer in pairs)
        share = f", {ours / workload.ideal:.1%} of the ideal {workload.ideal:,.0f}" if workload.ideal else ""
        print(f"{name}: Muster {ours:,.0f} steps/s, SB3 {theirs:,.0f}, median ratio {ratio:.2f}{share}", flush=True)


if __name__ == "__main__":
    main()
