"""The speed workloads, each defined once for every contender. This file imports none of them."""

import time
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

USUAL_SLEEP, RARE_SLEEP, RARE_SHARE = 0.01, 0.2, 0.05

SOLVED_RETURN, SOLVED_EPISODES, SOLVED_CHECK_STEPS = 475, 10, 5000
"""`solve-cartpole` ends at this mean return over these many episodes, which are played every so many steps."""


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
    """Collect `round_steps`, take `round_updates` gradient steps of `batch_size`, and repeat."""

    algorithm: str
    env: str | type[gymnasium.Env]
    envs: int
    round_steps: int
    round_updates: int
    batch_size: int
    width: int
    """Of both hidden layers. PPO has tanh, and separate actor and critic. The others have ReLU."""
    rounds: dict[str, int]
    """For each contender that runs it: as many as take each about as long, 10 to 20 seconds."""
    required: float
    """The least ratio to Stable-Baselines3, or share of `ideal`, that meets the target."""
    goal: float
    normalize: bool = False
    ideal: float | None = None
    """Steps per second if nothing but the env's sleep took any time. Such envs get a process each."""
    collectors: int = 1
    threads: int = 1
    """Of Muster's learner."""

    @property
    def epochs(self) -> int:
        return self.round_updates * self.batch_size // self.round_steps

    def make_env(self) -> gymnasium.Env:
        return gymnasium.make(self.env) if isinstance(self.env, str) else self.env()


_PPO = dict(algorithm="ppo", envs=16, round_steps=2048, batch_size=256, width=64)

WORKLOADS = {
    "ppo-cartpole": Workload(
        **_PPO,
        env="CartPole-v1",
        round_updates=32,
        rounds={"muster": 200, "muster-lag-0": 130, "muster-envpool": 200, "sb3": 60, "sb3-2-threads": 60, "rllib": 24},
        required=2.5,
        goal=5,
    ),
    "ppo-cheetah": Workload(
        **_PPO,
        env="HalfCheetah-v5",
        normalize=True,
        round_updates=80,
        rounds={"muster": 75, "muster-lag-0": 60, "sb3": 25, "sb3-2-threads": 25, "rllib": 12},
        collectors=2,
        required=2,
        goal=3,
    ),
    "dqn-cartpole": Workload(
        algorithm="dqn",
        env="CartPole-v1",
        envs=8,
        round_steps=256,
        round_updates=32,
        batch_size=64,
        width=64,
        rounds={"muster": 500, "sb3": 200, "sb3-2-threads": 200},
        required=2,
        goal=4,
    ),
    "sac-pendulum": Workload(
        algorithm="sac",
        env="Pendulum-v1",
        envs=8,
        round_steps=32,
        round_updates=32,
        batch_size=256,
        width=256,
        rounds={"muster": 50, "sb3": 30, "sb3-2-threads": 30},
        threads=2,
        required=1.3,
        goal=2,
    ),
    "ppo-uneven": Workload(
        **_PPO,
        env=Uneven,
        round_updates=32,
        rounds={"muster": 10, "sb3": 1, "sb3-2-threads": 1},
        ideal=16 / (RARE_SHARE * RARE_SLEEP + (1 - RARE_SHARE) * USUAL_SLEEP),
        required=0.85,
        goal=0.95,
    ),
}
