"""Games of two sides, and opponents for them. Nothing here imports torch."""

import numpy as np
from gymnasium import spaces

ROCK, PAPER, SCISSORS = range(3)


class RockPaperScissors:
    """One round. Each sees its own seat."""

    possible_agents = ["left", "right"]

    def observation_space(self, agent):
        return spaces.Discrete(2)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        return dict(left=0, right=1), {}

    def step(self, actions):
        won, ended, self.agents = (actions["left"] - actions["right"] + 1) % 3 - 1, self.agents, []
        return dict(left=0, right=1), dict(left=won, right=-won), dict.fromkeys(ended, True), {}, {}


def rock(observation, action_mask):
    return ROCK


def paper(observation, action_mask):
    return PAPER


def scissors(observation, action_mask):
    return np.array(SCISSORS)
