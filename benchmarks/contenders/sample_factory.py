"""A PPO workload on Sample Factory, which pins an older Gymnasium. A further argument is `serial`."""

import sys
import time
from pathlib import Path
from typing import Any

import gymnasium
import torch
from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks.contenders.report import Measured, answer
from benchmarks.workloads import Workload


class Rounds(AlgoObserver):
    """Notes the time and the mean return at the end of each round of learning."""

    def __init__(self) -> None:
        self.ends: list[tuple[float, float]] = []

    def on_training_step(self, runner: Any, training_iteration_since_resume: int) -> None:
        returns = runner.policy_avg_stats.get("reward", [[0.0]])[0]
        self.ends.append((time.perf_counter(), float(sum(returns) / len(returns))))


def make_env(name: str, *_: object, **__: object) -> gymnasium.Env:
    return gymnasium.make(name)


def measure(workload: Workload, seed: int, rounds: int) -> Measured:
    """The first round is start-up, and is not timed."""
    is_serial = "serial" in sys.argv
    options = dict(
        env=workload.env,
        seed=seed,
        device="cpu",
        train_for_env_steps=rounds * workload.round_steps,
        serial_mode=is_serial,
        async_rl=not is_serial,
        batched_sampling=True,
        num_workers=1,
        num_envs_per_worker=workload.envs,
        worker_num_splits=1,
        rollout=workload.round_steps // workload.envs,
        batch_size=workload.batch_size,
        num_batches_per_epoch=workload.round_steps // workload.batch_size,
        num_epochs=workload.epochs,
        use_rnn=False,
        actor_critic_share_weights=False,
        nonlinearity="tanh",
        normalize_input=workload.normalize,
        learning_rate=3e-4,
        ppo_clip_ratio=0.2,
        decorrelate_experience_max_seconds=0,
        decorrelate_envs_on_one_worker=False,
        stats_avg=workload.envs,
    )
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += ["--encoder_mlp_layers", *[str(workload.width)] * 2]
    register_env(workload.env, make_env)
    torch.set_num_threads(1)
    _, runner = make_runner(parse_full_cfg(parse_sf_args(arguments)[0], arguments))
    runner.register_observer(observer := Rounds())
    if runner.init() or runner.run():
        sys.exit("Sample Factory failed.")

    saved = torch.load(max(Path("train_dir").rglob("checkpoint_*.pth")), weights_only=False)
    (started, _), *timed = observer.ends
    env_steps = len(timed) * workload.round_steps
    updates = round(saved["train_step"] * env_steps / saved["env_steps"])
    return Measured(env_steps, updates, timed[-1][0] - started, [(end - started, score) for end, score in timed])


if __name__ == "__main__":
    answer(measure)
