"""What Stable-Baselines3 and SBX have in common: one API, so one way to set a workload up and to time it."""

import time
from statistics import fmean
from typing import Any

from gymnasium.wrappers import FrameStackObservation
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

from benchmarks.workloads import Workload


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


def build(library: Any, workload: Workload, seed: int, **policy: Any) -> Any:
    """As for Muster, starting the envs is not timed."""
    make = (lambda: FrameStackObservation(workload.make_env(), 4)) if workload.has_pixels else workload.make_env
    envs = VecMonitor((SubprocVecEnv if workload.ideal else DummyVecEnv)([make] * workload.envs))
    if workload.normalize:
        envs = VecNormalize(envs, norm_reward=False)
    steps_each = workload.round_steps // workload.envs
    policy |= {} if workload.has_pixels else dict(net_arch=[workload.width] * 2)
    options = dict(batch_size=workload.batch_size, policy_kwargs=policy, seed=seed, device="cpu")
    if workload.algorithm == "ppo":
        options |= dict(n_steps=steps_each, n_epochs=workload.epochs)
    else:
        options |= dict(train_freq=steps_each, gradient_steps=workload.round_updates, learning_starts=0)
    model = getattr(library, workload.algorithm.upper())(
        "CnnPolicy" if workload.has_pixels else "MlpPolicy", envs, **options
    )
    model.set_logger(Logger(folder=None, output_formats=[]))
    envs.reset()
    return model
