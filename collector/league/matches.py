"""An evaluation's games: against each opponent in turn, from both seats."""

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player
from muster.collector.league.seating import Seating
from muster.core.data.archive import Array
from muster.core.protocol.messages import Tallies


class Matches:
    """A `Referee`."""

    def __init__(self, seating: Seating, opponents: dict[str, Player], games: int) -> None:
        self._seating, self._opponents = seating, opponents
        self._players = list(opponents.values())
        rounds, self._against = np.divmod(np.arange(games), len(opponents))
        self._seats = (rounds + self._against) % 2
        self._margins = np.zeros(games)

    def begin(self, env: int, episode: int) -> None:
        self._seating.seat(env, self._players[self._against[episode]], self._seats[episode])

    def judge(self, steps: Arrivals, episodes: Array) -> Arrivals:
        steps = self._seating.own_side(steps)
        self._margins[episodes] = self._seating.margin[steps.envs]
        return steps

    def tallies(self, returns: list[float]) -> Tallies:
        wins, draws, losses = (np.count_nonzero(np.sign(self._margins) == sign) for sign in (1, 0, -1))
        counts = {"wins": wins, "draws": draws, "losses": losses, "points": wins + draws / 2}
        tallies = {f"eval_{name}": (float(count), len(returns)) for name, count in counts.items()}
        for index, name in enumerate(self._opponents):
            own = np.array(returns)[self._against == index]
            tallies[f"eval_against/{name}"] = (float(own.sum()), len(own))
        return tallies
