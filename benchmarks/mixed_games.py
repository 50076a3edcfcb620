"""Three small zero-sum games whose equilibria are mixed, each with its exact exploitability.

Exploitability is what a best response wins from a policy, as a mean over the two seats. It is 0 at an equilibrium.
"""

import random

import numpy as np
from gymnasium import spaces

PLAYERS = ("first", "second")


class OneMove:
    """Both players move at once. The second pays the first `payoffs[first's action][second's action]`."""

    possible_agents = PLAYERS
    VIEW = np.ones(1, np.float32)

    def __init__(self, payoffs: list[list[float]], scale: float = 1.0) -> None:
        self.payoffs, self.scale = np.array(payoffs, float), scale

    def observation_space(self, agent):
        return spaces.Box(0, 1, (1,))

    def action_space(self, agent):
        return spaces.Discrete(self.payoffs.shape[PLAYERS.index(agent)])

    def reset(self, seed=None, options=None):
        self.agents = list(PLAYERS)
        return dict.fromkeys(PLAYERS, self.VIEW), {}

    def step(self, actions):
        self.agents = []
        pay = self.scale * self.payoffs[actions["first"], actions["second"]]
        ended, cut = dict.fromkeys(PLAYERS, True), dict.fromkeys(PLAYERS, False)
        return dict.fromkeys(PLAYERS, self.VIEW), {"first": pay, "second": -pay}, ended, cut, {}

    def exploitability(self, policy) -> float:
        """In units of `scale`."""
        first, second = (policy.probabilities(self.VIEW, agent=player) for player in PLAYERS)
        return float((self.payoffs @ second).max() - (first @ self.payoffs).min()) / 2


class Bluff:
    """The first player alone sees whether its card wins, and checks for a stake of 1 or bets.

    After a bet, the second folds and loses 1, or calls for a stake of 2. At the equilibrium a winning card always
    bets, a losing one does a third of the time, and two thirds of the bets are called.
    """

    possible_agents = PLAYERS
    LOSING, WINNING, UNSEEN = np.eye(3, dtype=np.float32)

    def __init__(self, scale: float = 1.0) -> None:
        self.scale, self.random = scale, random.Random()

    def observation_space(self, agent):
        return spaces.Box(0, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        if agent == "second":
            return self.UNSEEN
        return self.WINNING if self.card > 0 else self.LOSING

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.random.seed(seed)
        self.card, self.agents, self.agent_selection = self.random.choice([-1, 1]), list(PLAYERS), "first"
        self.rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}

    def step(self, action):
        mover = self.agent_selection
        self.agent_selection = "second" if mover == "first" else "first"
        if action is None:
            self.agents.remove(mover)
            self.rewards = {}
        elif mover == "second":
            self._end(2 * self.card if action else 1)
        elif not action:
            self._end(self.card)

    def _end(self, pay: int) -> None:
        self.rewards = {"first": self.scale * pay, "second": -self.scale * pay}
        self.terminations = dict.fromkeys(PLAYERS, True)

    def exploitability(self, policy) -> float:
        """In units of `scale`."""
        bluff, bet = (policy.probabilities(card, agent="first")[1] for card in (self.LOSING, self.WINNING))
        call = policy.probabilities(self.UNSEEN, agent="second")[1]
        best_first = (1 + call + max(-1, 1 - 3 * call)) / 2
        best_second = (bet - bluff + max(-bet - bluff, 2 * (bluff - bet))) / 2
        return float(best_first + best_second) / 2


GAMES = {
    "biased": (OneMove, {"payoffs": [[0, -1, 2], [1, 0, -1], [-2, 1, 0]]}),
    "lopsided": (OneMove, {"payoffs": [[1.5, -1, 0, 1], [-1, 0.5, -0.5, 1], [-1, -1, 1.5, 0]]}),
    "bluff": (Bluff, {}),
}
"""Each game's class and arguments. `biased` is rock-paper-scissors in which rock wins double."""
