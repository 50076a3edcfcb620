"""The speed workloads, each defined once for every contender. This file imports none of them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium
import numpy as np

USUAL_SLEEP, RARE_SLEEP, RARE_SHARE = 0.01, 0.2, 0.05

SOLVED_RETURN, SOLVED_EPISODES, SOLVED_CHECK_STEPS = 475, 10, 5000
"""`solve-cartpole` ends at this mean return over these many episodes, which are played every so many steps."""
HOPPER_RETURN, HOPPER_EPISODES = 2000, 5
"""`solve-hopper` ends at this mean return over these many episodes."""
COMPILING_ROUNDS = 3
"""The first rounds of a contender that compiles, which are not timed."""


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


def pong() -> gymnasium.Env:
    """Single frames of 84 x 84. Each contender stacks four in its own way."""
    return gymnasium.wrappers.AtariPreprocessing(gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1))


@dataclass(frozen=True)
class Workload:
    """Collect `round_steps`, take `round_updates` gradient steps of `batch_size`, and repeat."""

    algorithm: str
    env: str | Callable[[], gymnasium.Env]
    envs: int
    round_steps: int
    round_updates: int
    batch_size: int
    width: int
    """Of both hidden layers. PPO has tanh, and separate actor and critic. The others have ReLU."""
    rounds: dict[str, int]
    """For each contender that runs it: as many as take each about as long."""
    targets: dict[str, float]
    """The least ratio that the project aims for, by peer, or the least share of the "ideal"."""
    normalize: bool = False
    ideal: float | None = None
    """Steps per second if nothing but the env's sleep took any time. Such envs get a process each."""
    manager: str = "inline"
    collectors: int = 1
    """Those that share Muster's envs. At its default of 8 envs in each, 16 are what it starts on two cores."""

    @property
    def epochs(self) -> int:
        return self.round_updates * self.batch_size // self.round_steps

    @property
    def has_pixels(self) -> bool:
        """Then actor and critic share the convolutions of Mnih et al. 2015, and one ReLU layer of `width`."""
        return self.env is pong

    def make_env(self) -> gymnasium.Env:
        return gymnasium.make(self.env) if isinstance(self.env, str) else self.env()


_PPO = dict(algorithm="ppo", envs=16, round_steps=2048, batch_size=256, width=64)

WORKLOADS = {
    "ppo-cartpole": Workload(
        **_PPO,
        env="CartPole-v1",
        round_updates=32,
        collectors=2,
        rounds={"muster": 120, "muster-1-collector": 120, "sb3": 30, "sbx": 30, "sample_factory": 15, "rllib": 12},
        targets={"sb3": 3, "sbx": 2.5, "sample_factory": 1},
    ),
    "ppo-cheetah": Workload(
        **_PPO,
        env="HalfCheetah-v5",
        normalize=True,
        round_updates=80,
        collectors=2,
        rounds={"muster": 50, "muster-1-collector": 50, "sb3": 10, "sbx": 10, "rllib": 6},
        targets={"sb3": 2.8, "sbx": 2.5},
    ),
    "dqn-cartpole": Workload(
        algorithm="dqn",
        env="CartPole-v1",
        envs=8,
        round_steps=128,
        round_updates=16,
        batch_size=64,
        width=64,
        rounds={"muster": 700, "muster-compiled": 700, "sb3": 200, "sbx": 500},
        targets={"sb3": 3, "sbx": 1.05},
    ),
    "sac-pendulum": Workload(
        algorithm="sac",
        env="Pendulum-v1",
        envs=8,
        round_steps=32,
        round_updates=32,
        batch_size=256,
        width=256,
        rounds={"muster": 60, "muster-compiled": 60, "muster-1-thread": 40, "sb3": 15, "sbx": 30},
        targets={"sb3": 2, "sbx": 1.05},
    ),
    "ppo-vector": Workload(
        algorithm="ppo",
        env="CartPole-v1",
        envs=256,
        round_steps=32_768,
        round_updates=32,
        batch_size=4096,
        width=64,
        manager="vector",
        rounds={"muster": 30, "muster-inline": 12},
        targets={"muster-inline": 2.5},
    ),
    "ppo-pixels": Workload(
        algorithm="ppo",
        env=pong,
        envs=8,
        round_steps=1024,
        round_updates=16,
        batch_size=256,
        width=512,
        rounds={"muster": 10, "sb3": 3},
        targets={"sb3": 1.2},
    ),
    "ppo-uneven": Workload(
        **_PPO,
        env=Uneven,
        round_updates=32,
        manager="process",
        rounds={"muster": 10, "sb3": 1},
        ideal=16 / (RARE_SHARE * RARE_SLEEP + (1 - RARE_SHARE) * USUAL_SLEEP),
        targets={"ideal": 0.9},
    ),
}
