"""A workload on Stable-Baselines3, tuned. A further argument is `2-threads`. `solve SEED` runs `solve-cartpole`."""

import sys
import time

import stable_baselines3
import torch
from stable_baselines3.common.callbacks import EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

from benchmarks.contenders.baselines import Curve, build
from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import SOLVED_CHECK_STEPS, SOLVED_EPISODES, SOLVED_RETURN, Workload


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    torch.set_num_threads(2 if "2-threads" in sys.argv else 1)
    model = build(stable_baselines3, workload, seed, optimizer_kwargs=dict(fused=True))

    model.learn(rounds * workload.round_steps, curve := Curve())

    seconds = time.perf_counter() - curve.started
    model.env.close()
    optimizer = (model.critic if workload.algorithm == "sac" else model.policy).optimizer
    return Measured(model.num_timesteps, int(next(iter(optimizer.state.values()))["step"]), seconds, curve.points)


def solve(seed: int) -> None:
    """With the settings that RL Baselines3 Zoo tuned for CartPole."""
    torch.set_num_threads(1)
    evaluation = EvalCallback(
        make_vec_env("CartPole-v1", SOLVED_EPISODES, seed=seed + 1000),
        StopTrainingOnRewardThreshold(SOLVED_RETURN),
        n_eval_episodes=SOLVED_EPISODES,
        eval_freq=SOLVED_CHECK_STEPS // 8,
    )
    tuned = dict(n_steps=32, batch_size=256, n_epochs=20, gamma=0.98, gae_lambda=0.8)
    falling = dict(learning_rate=lambda left: 1e-3 * left, clip_range=lambda left: 0.2 * left)
    fused = dict(policy_kwargs=dict(optimizer_kwargs=dict(fused=True, eps=1e-5)))
    envs = make_vec_env("CartPole-v1", 8, seed=seed)
    model = stable_baselines3.PPO("MlpPolicy", envs, seed=seed, device="cpu", **tuned, **falling, **fused)
    model.set_logger(Logger(folder=None, output_formats=[]))
    model.learn(100_000, evaluation)
    if evaluation.best_mean_reward < SOLVED_RETURN:
        sys.exit(f"Stable-Baselines3 reached only {evaluation.best_mean_reward}.")


if __name__ == "__main__":
    torch.distributions.Distribution.set_default_validate_args(False)
    if sys.argv[1] == "solve":
        solve(int(sys.argv[2]))
    else:
        answer(measure)
