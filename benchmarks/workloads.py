"""The speed workloads, each defined once for Muster and for Stable-Baselines3."""

import time
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

ENVS = 16
BATCH_STEPS = 2048
MINIBATCH_STEPS = 256

USUAL_SLEEP, RARE_SLEEP, RARE_SHARE = 0.01, 0.2, 0.05


class Uneven(gymnasium.Wrapper):
    """CartPole whose step sleeps 10 ms, and one time in twenty 200 ms."""

    def __init__(self) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self._random = np.random.default_rng(0)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self._random = np.random.default_rng(seed)
        return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> Any:
        time.sleep(RARE_SLEEP if self._random.random() < RARE_SHARE else USUAL_SLEEP)
        return super().step(action)


@dataclass(frozen=True)
class Workload:
    """PPO on 16 envs: 2,048 steps a batch, minibatches of 256, separate 64-64 tanh actor and critic."""

    env: dict[str, Any]
    batches: int
    peer_batches: int
    epochs: int = 4
    ideal: float | None = None
    """Steps per second if nothing but the env's sleep took any time."""
    system: dict[str, int] = field(default_factory=lambda: dict(collectors=1, envs_per_collector=ENVS))

    @property
    def updates_per_batch(self) -> int:
        return self.epochs * BATCH_STEPS // MINIBATCH_STEPS

    def muster_config(self, seed: int) -> dict[str, Any]:
        return dict(
            seed=seed,
            env=self.env,
            policy=dict(
                type="ppo",
                model=dict(hidden=[64, 64], activation="tanh"),
                collect=dict(steps=BATCH_STEPS),
                learn=dict(epochs=self.epochs, batch_size=MINIBATCH_STEPS),
                eval=dict(every_steps=None),
            ),
            stop=dict(env_steps=self.batches * BATCH_STEPS),
            system=self.system,
        )

    def make_env(self) -> Any:
        return gymnasium.make(self.env["id"]) if "id" in self.env else self.env["factory"]()


WORKLOADS = {
    "ppo-cartpole": Workload(dict(id="CartPole-v1"), batches=100, peer_batches=30),
    "ppo-uneven": Workload(
        dict(factory=Uneven, manager="process"),
        batches=10,
        peer_batches=1,
        ideal=ENVS / (RARE_SHARE * RARE_SLEEP + (1 - RARE_SHARE) * USUAL_SLEEP),
    ),
}
