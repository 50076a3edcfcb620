"""An env that writes each of its calls into a file, and that diverges when told to. Nothing here imports torch."""

import os
import time
from pathlib import Path

import gymnasium
import numpy as np
from gymnasium import spaces


def calls_in(meter):
    text = Path(meter).read_text()
    return text.count("s"), text.count("r")


class Metered(gymnasium.Env):
    """Shows its step, pays 1 and costs its action. It fails as `fault` says, at `fails_at` of odd episodes."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def __init__(self, meter=os.devnull, length=10, fault=None, fails_at=4, always=False):
        self.meter, self.length, self.fault, self.fails_at, self.always = meter, length, fault, fails_at, always
        self.note("b")

    def note(self, letter):
        with open(self.meter, "a") as file:  # noqa: PTH123
            file.write(letter)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed and seed % 2**31)
        self.note("r")
        self.steps, self.is_doomed = 0, self.always or self.np_random.random() < 0.5
        if self.fault == "reset" and self.is_doomed:
            raise RuntimeError("no licence")
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.note("s")
        self.steps += 1
        observation, reward = np.full(1, self.steps, np.float32), 1.0
        match self.fault if self.is_doomed and self.steps == self.fails_at else None:
            case "raise":
                raise RuntimeError("the solver diverged")
            case "exit":
                os._exit(7)
            case "hang":
                time.sleep(600)
            case "observation":
                observation[0] = np.nan
            case "reward":
                reward = np.nan
            case "shape":
                observation = np.zeros(2, np.float32)
        return observation, reward, False, self.steps == self.length, {"cost": float(action)}


class Slow(Metered):
    def step(self, action):
        time.sleep(0.02)
        return super().step(action)


def metered_rows(num_envs, mode, **kwargs):
    return gymnasium.vector.SyncVectorEnv([lambda: Metered(**kwargs)] * num_envs, autoreset_mode=mode)
