"""Rates players from their games, by the Bradley-Terry model."""

from collections.abc import Iterable, Sequence

import numpy as np

from muster.core.protocol.messages import Record

_ELO_PER_LOGIT = 400 / np.log(10)


def fit_ratings(players: Sequence[str], pairs: Iterable[tuple[str, str, Record]]) -> dict[str, float]:
    """Return ratings on the Elo scale, with the first player at 0. The pairs must connect all players.

    The model has the log odds of a pair's points equal the difference of their strengths. This is its weighted least
    squares fit (Berkson 1944), with one draw added to each pair so that a clean sweep has finite odds.
    """
    place = {name: index for index, name in enumerate(players)}
    normal, target = np.zeros((len(place), len(place))), np.zeros(len(place))
    for player, opponent, record in pairs:
        won, lost = record.points + 0.5, record.games - record.points + 0.5
        weight, a, b = won * lost / (won + lost), place[player], place[opponent]
        normal[[a, b, a, b], [a, b, b, a]] += [weight, weight, -weight, -weight]
        target[[a, b]] += weight * np.log([won / lost, lost / won])
    strengths = np.linalg.solve(normal[1:, 1:], target[1:])
    return dict(zip(players, [0.0, *(_ELO_PER_LOGIT * strengths).round(1).tolist()], strict=True))
