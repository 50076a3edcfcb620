"""Envs in which every step has a name."""

import secrets

import gymnasium
import numpy as np


class Counter(gymnasium.Env):
    """Observes two random numbers that name this env, and how many steps it has taken."""

    observation_space = gymnasium.spaces.Box(0, 1, (3,), np.float64)
    action_space = gymnasium.spaces.Discrete(2)

    def __init__(self):
        self.name = np.array([secrets.randbits(30), secrets.randbits(30), 0]) / 2**30

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.name.copy(), {}

    def step(self, action):
        self.name[2] += 1 / 2**30
        return self.name.copy(), float(action), self.np_random.random() < 0.05, False, {}


class Turns:
    """Two agents take turns on one `Counter`, so a batch often ends while a step is open."""

    possible_agents = ("first", "second")

    def __init__(self):
        self.counter = Counter()

    def observation_space(self, agent):
        return Counter.observation_space

    def action_space(self, agent):
        return Counter.action_space

    def observe(self, agent):
        return self.counter.name.copy()

    def reset(self, seed=None, options=None):
        self.counter.reset(seed=seed)
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.terminations, self.truncations, self.infos = {}, {}, {}

    def step(self, action):
        if action is None:
            self.agents.pop(0)
        else:
            _, reward, is_over, *_ = self.counter.step(action)
            self.rewards, self.terminations = {self.agents[0]: reward}, dict.fromkeys(self.agents, is_over)
            self.agents.reverse()
        self.agent_selection = self.agents[0] if self.agents else None
