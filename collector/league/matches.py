"""An evaluation's actor in a game of two sides: it plays each opponent in turn, from both seats."""

import numpy as np

from muster.collector.envs.checks import Arrivals
from muster.collector.league.players import Player
from muster.collector.league.seating import Seating
from muster.collector.tally import Columns, finite_column
from muster.core.data.archive import Array


class Matches(Seating):
    def schedule(self, opponents: dict[str, Player], games: int) -> None:
        """Share the next `games` episodes out over these opponents and the two seats."""
        self._names, self._players = list(opponents), list(opponents.values())
        rounds, self._against = np.divmod(np.arange(games), len(opponents))
        self._game_seats = (rounds + self._against) % 2
        self._game_margins = np.zeros(games)
        self._games = np.zeros(len(self._margin), np.int64)
        """The game that each env is playing."""

    def begin(self, env: int, episode: int) -> None:
        self._games[env] = episode
        self._seat(env, self._players[self._against[episode]], self._game_seats[episode])

    def own_side(self, steps: Arrivals) -> Arrivals:
        steps = super().own_side(steps)
        self._game_margins[self._games[steps.envs]] = self._margin[steps.envs]
        return steps

    def columns(self, returns: Array, is_failed: Array) -> Columns:
        """Return the metrics of the scheduled games, given the policy's return in each. A failed game is lost."""
        sign = np.where(is_failed, -1, np.sign(self._game_margins))
        shares = {"wins": sign > 0, "draws": sign == 0, "losses": sign < 0, "points": (sign + 1) / 2}
        columns = {f"eval_{name}": finite_column(values) for name, values in shares.items()}
        for index, name in enumerate(self._names):
            columns[f"eval_against/{name}"] = finite_column(np.where(self._against == index, returns, np.nan))
        return columns
