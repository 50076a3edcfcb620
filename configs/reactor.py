"""A fragile simulator with a limit: an exothermic reactor, which runs away when it is cooled too little.

docs/costly.md goes through this config.
"""

from typing import Any

import gymnasium
import numpy as np

STEPS = 50
HOTTEST = 345.0
"""The temperature in K above which the catalyst ages."""


class Reactor(gymnasium.Env[Any, Any]):
    """A stirred tank with a first-order reaction (Seborg et al., Process Dynamics and Control, example 2.5).

    The action sets the coolant's temperature, and the reward is the share of the feed that has been converted. A hotter
    tank converts more, but above 340 K it is unstable. When it ignites, the equations turn stiff, and the explicit
    Euler scheme diverges.
    """

    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gymnasium.spaces.Box(280, 320, (1,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.concentration, self.temperature = self.np_random.uniform([0.7, 320], [0.9, 330])
        return self.observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        coolant = float(action[0])
        with np.errstate(all="ignore"):
            for _ in range(10):  # of 0.01 minutes each
                rate = 7.2e10 * np.exp(-8750 / self.temperature) * self.concentration
                heating = (350 - self.temperature) + 209.2 * rate + 2.092 * (coolant - self.temperature)
                self.concentration += 0.01 * (1 - self.concentration - rate)
                self.temperature += 0.01 * heating
        info = {"temperature": self.temperature, "overheat": max(0.0, self.temperature - HOTTEST)}
        return self.observe(), 1 - self.concentration, False, False, info

    def observe(self) -> Any:
        if not 0 <= self.concentration <= 1:
            raise FloatingPointError(f"the solver diverged, to a concentration of {self.concentration:.3g}")
        return np.array([self.concentration, self.temperature], np.float32)


config = dict(
    env=dict(factory=Reactor, max_episode_steps=STEPS, failure_reward=-10, info_keys=["temperature"]),
    policy=dict(type="efficient_sac", constraints=dict(overheat=25), eval=dict(episodes=5, every_steps=1000)),
    stop=dict(simulator_steps=10_000),
)
