"""OpenSpiel's games of turns in PettingZoo's API, and an opponent for one of them. It needs the `openspiel` extra."""

import random
from typing import Any

import numpy as np
import pyspiel
from gymnasium import spaces


class Game:
    """A player observes all that it has seen so far. The env itself deals the cards."""

    def __init__(self, name: str) -> None:
        self.game = game = pyspiel.load_game(name)
        self.possible_agents = [f"player_{number}" for number in range(game.num_players())]
        self._has_secrets = game.get_type().provides_information_state_tensor
        self._actions, self._random = game.num_distinct_actions(), random.Random()
        self._size = game.information_state_tensor_size() if self._has_secrets else game.observation_tensor_size()

    def observation_space(self, agent: str) -> spaces.Dict:
        board = spaces.Box(-np.inf, np.inf, (self._size,))
        return spaces.Dict(observation=board, action_mask=spaces.MultiBinary(self._actions))

    def action_space(self, agent: str) -> "spaces.Discrete[Any]":
        return spaces.Discrete(self._actions)

    def reset(self, seed: int | None = None, options: Any = None) -> None:
        if seed is not None:
            self._random.seed(seed)
        self.position, self.agents = self.game.new_initial_state(), list(self.possible_agents)
        self.infos: dict[str, Any] = {agent: {} for agent in self.agents}
        self.truncations = dict.fromkeys(self.agents, False)
        self._advance()

    def observe(self, agent: str) -> dict[str, Any]:
        return self.view(self.position, self.possible_agents.index(agent))

    def view(self, position: Any, player: int) -> dict[str, Any]:
        seen = (position.information_state_tensor if self._has_secrets else position.observation_tensor)(player)
        mask = position.legal_actions_mask(player) or [0] * self._actions  # which is empty off its turn
        return {"observation": np.array(seen, np.float32), "action_mask": np.array(mask, bool)}

    def step(self, action: int | None) -> None:
        if action is None:
            self.agents.remove(self.agent_selection)
            self.agent_selection: str = self.agents[0] if self.agents else ""
        else:
            self.position.apply_action(action)
            self._advance()

    def _advance(self) -> None:
        position = self.position
        while position.is_chance_node():
            position.apply_action(self._random.choices(*zip(*position.chance_outcomes(), strict=True))[0])
        is_over = position.is_terminal()
        self.agent_selection = self.agents[0 if is_over else position.current_player()]
        self.terminations = dict.fromkeys(self.agents, is_over)
        self.rewards = dict(zip(self.agents, position.returns(), strict=True)) if is_over else {}


_COLUMNS = (3, 2, 4, 1, 5, 0, 6)
_CELLS = 1 << (np.arange(6)[:, None] + 7 * np.arange(7))
"""A board is a number with a bit for each cell: seven to a column, of which the top one stays empty."""


def minimax(observation: dict[str, Any], action_mask: Any, depth: int = 4) -> int:
    """For Connect Four: looks `depth` moves ahead for wins and losses, and picks among the best moves at random."""
    own, other, _ = (int(_CELLS[plane > 0].sum()) for plane in observation["observation"].reshape(3, 6, 7))
    values = {column: _value(own, other, column, depth, -depth, depth) for column in _COLUMNS if action_mask[column]}
    return random.choice([column for column, value in values.items() if value == max(values.values())])


def _value(own: int, other: int, column: int, depth: int, alpha: int, beta: int) -> int:
    """Of a move for its maker, by alpha-beta search. A sooner win is worth more."""
    own |= ((own | other) + (1 << 7 * column)) & (63 << 7 * column)
    if any((pairs := own & (own >> shift)) & (pairs >> 2 * shift) for shift in (1, 6, 7, 8)):
        return depth
    if depth == 1 or not (replies := [each for each in _COLUMNS if not (own | other) >> (7 * each + 5) & 1]):
        return 0
    for reply in replies:
        if (beta := min(beta, -_value(other, own, reply, depth - 1, -beta, -alpha))) <= alpha:
            break
    return beta
