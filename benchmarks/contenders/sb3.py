"""A workload on Stable-Baselines3. A further argument is `2-threads`. `solve SEED` runs `solve-cartpole` instead."""

import sys
import time
from statistics import fmean

import torch
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, EvalCallback, StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import SOLVED_CHECK_STEPS, SOLVED_EPISODES, SOLVED_RETURN, Workload


class Curve(BaseCallback):
    def __init__(self) -> None:
        super().__init__()
        self.started, self.points = time.perf_counter(), []

    def _on_step(self) -> bool:
        return True

    def _on_rollout_end(self) -> None:
        if episodes := self.model.ep_info_buffer:
            self.points.append((time.perf_counter() - self.started, fmean(episode["r"] for episode in episodes)))
            episodes.clear()


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    torch.set_num_threads(2 if "2-threads" in sys.argv else 1)
    envs = VecMonitor((SubprocVecEnv if workload.ideal else DummyVecEnv)([workload.make_env] * workload.envs))
    if workload.normalize:
        envs = VecNormalize(envs, norm_reward=False)
    steps_each = workload.round_steps // workload.envs
    options = dict(batch_size=workload.batch_size, policy_kwargs=dict(net_arch=[workload.width] * 2), seed=seed)
    if workload.algorithm == "ppo":
        options |= dict(n_steps=steps_each, n_epochs=workload.epochs)
    else:
        options |= dict(train_freq=steps_each, gradient_steps=workload.round_updates, learning_starts=0)
    model = {"ppo": PPO, "dqn": DQN, "sac": SAC}[workload.algorithm]("MlpPolicy", envs, device="cpu", **options)
    model.set_logger(Logger(folder=None, output_formats=[]))
    envs.reset()  # as for Muster, starting the envs is not timed

    model.learn(rounds * workload.round_steps, curve := Curve())

    seconds = time.perf_counter() - curve.started
    envs.close()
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
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=seed), seed=seed, device="cpu", **tuned, **falling)
    model.set_logger(Logger(folder=None, output_formats=[]))
    model.learn(100_000, evaluation)
    if evaluation.best_mean_reward < SOLVED_RETURN:
        sys.exit(f"Stable-Baselines3 reached only {evaluation.best_mean_reward}.")


if __name__ == "__main__":
    if sys.argv[1] == "solve":
        solve(int(sys.argv[2]))
    else:
        answer(measure)
