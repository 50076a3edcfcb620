"""A PPO workload on RLlib. It pins another Gymnasium, so it runs in a virtual environment of its own."""

import os
import time
from pathlib import Path

import ray
import torch
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import Workload

ENV_RUNNERS = 2
"""One for each core. They are idle while the driver learns."""


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    os.environ["HOME"] = str(Path.cwd())  # without this file there, Ray asks cloud metadata services where it is
    Path("ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    ray.init(num_cpus=ENV_RUNNERS + 1, include_dashboard=False)
    torch.set_num_threads(1)
    algorithm = (
        PPOConfig()
        .environment(workload.env)
        .env_runners(
            num_env_runners=ENV_RUNNERS,
            num_envs_per_env_runner=workload.envs // ENV_RUNNERS,
            env_to_module_connector=(lambda *_: MeanStdFilter()) if workload.normalize else None,
        )
        .rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[workload.width] * 2, vf_share_layers=False))
        .training(
            train_batch_size_per_learner=workload.round_steps,
            minibatch_size=workload.batch_size,
            num_epochs=workload.epochs,
            lr=3e-4,
            lambda_=0.95,
            clip_param=0.2,
            grad_clip=0.5,
            use_kl_loss=False,
            vf_clip_param=float("inf"),
        )
        .reporting(metrics_num_episodes_for_smoothing=workload.envs)
        .debugging(seed=seed)
        .build_algo()
    )
    started, curve = time.perf_counter(), []
    for _ in range(rounds):
        collected = algorithm.train()["env_runners"]
        if (score := collected.get("episode_return_mean")) is not None:
            curve.append((time.perf_counter() - started, float(score)))
    seconds = time.perf_counter() - started

    optimizer = algorithm.learner_group._learner.get_optimizer()
    updates = int(next(iter(optimizer.state.values()))["step"])
    algorithm.stop()
    ray.shutdown()
    return Measured(int(collected["num_env_steps_sampled_lifetime"]), updates, seconds, curve)


if __name__ == "__main__":
    answer(measure)
