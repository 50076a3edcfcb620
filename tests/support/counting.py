"""An env whose every step can be worked out from what it shows, for one agent and for two."""

import gymnasium
import numpy as np
from gymnasium import spaces


def length_of(episode):
    return 2 + int(episode) % 5


class Count(gymnasium.Env):
    """Shows [a random number for the episode, its step, its seat], and pays 1 plus the action plus `bonus`."""

    observation_space, action_space = spaces.Box(0, 2**24, (3,)), spaces.Discrete(2)
    bonus = 0

    def __init__(self, is_endless=False):
        self.is_endless = is_endless

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed and seed % 2**31)
        self.episode, self.steps = int(self.np_random.integers(2**24)), 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        is_over, is_odd = self.steps == length_of(self.episode) and not self.is_endless, bool(self.episode % 2)
        return self.show(), self.pay(action), is_over and not is_odd, is_over and is_odd, {"step": self.steps}

    def show(self, seat=0):
        return np.array([self.episode, self.steps, seat], np.float32)

    def pay(self, action):
        return 1.0 + action + self.bonus


class CountingPair:
    """Two seats at one `Count`, in PettingZoo's parallel API."""

    possible_agents = ["seat_0", "seat_1"]
    bonus = 0

    def __init__(self, is_endless=False):
        self.table = Count(is_endless)

    def observation_space(self, agent):
        return Count.observation_space

    def action_space(self, agent):
        return Count.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.table.bonus = list(self.possible_agents), self.bonus
        self.table.reset(seed=seed)
        return self.show(), {}

    def step(self, actions):
        *_, terminated, truncated, info = self.table.step(0)
        self.agents = [] if terminated or truncated else self.agents
        rewards = {agent: self.table.pay(action) for agent, action in actions.items()}
        return self.show(), rewards, *(dict.fromkeys(actions, each) for each in (terminated, truncated, info))

    def show(self):
        return {agent: self.table.show(seat) for seat, agent in enumerate(self.possible_agents)}
