"""Self-play's pool of past versions, and its matchmaking.

A batch's games count when it is learned from, so the standings never depend on how far collecting has run ahead.
"""

from collections import Counter
from itertools import pairwise

import numpy as np

from muster.commander.ledger import Ledger, OpenBatch
from muster.commander.plan import Plan
from muster.commander.ratings import fit_ratings
from muster.core.config.league import LATEST
from muster.core.data.opponents import member_name, name_opponents
from muster.core.protocol.league import League, Member, Player
from muster.core.protocol.messages import Opponent, Record
from muster.core.system.seeding import derive_seed


def draw_opponents(batch: OpenBatch, ledger: Ledger, plan: Plan) -> list[Opponent]:
    league, settings = ledger.league, plan.settings.league
    if league is None or settings is None or settings.latest_share == 1:
        return []
    if not (odds := chances(league)):
        return []
    generator = np.random.default_rng(derive_seed(plan.settings.seed, "league", batch.number))
    drawn = Counter(generator.choice(list(odds), settings.opponents_per_batch, p=list(odds.values())).tolist())
    share = (1 - settings.latest_share) / settings.opponents_per_batch
    files = {member.name: member.snapshot for member in league.members}
    return [Opponent(name=name, share=count * share, snapshot=files.get(name)) for name, count in drawn.items()]


def chances(league: League) -> dict[str, float]:
    """Return each opponent's chance: by the square of the share of points lost to it (Vinyals et al. 2019).

    That share is from the games since the last member but one joined, and one win and one loss.
    """
    recent = [league.payoffs.get(player.name, {}) for player in (league.latest, *league.members[-1:])]
    weights = {}
    for player in (*league.members, *league.opponents):
        seen = sum((row[player.name] for row in recent if player.name in row), Record(wins=1, losses=1))
        weights[player.name] = (1 - seen.points / seen.games) ** 2
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


def begin(ledger: Ledger, plan: Plan) -> None:
    """Start the league, if the run has one, with version 0 as its first member."""
    if (settings := plan.settings.league) is not None:
        fixed = [Player(name=name) for name in name_opponents(settings.opponents, "league.opponents")]
        ledger.league = League(latest=Player(name=LATEST), opponents=fixed)
        _add_member(ledger.league, ledger)
        _rate(ledger.league)


def record(ledger: Ledger, plan: Plan, batch: OpenBatch) -> dict[str, float]:
    """Count the games of the batch that the newest version has learned from. Return metrics."""
    league, settings = ledger.league, plan.settings.league
    if league is None or settings is None:
        return {}
    league.games += batch.episodes
    row = league.payoffs.setdefault(LATEST, {})
    for player in (*league.members, *league.opponents):
        if (games := batch.games.get(player.name)) is not None:
            row[player.name] = row.get(player.name, Record()) + games
            player.games += games.games
            league.latest.games += games.games
    every = settings.add_every_steps
    if ledger.learned_steps // every > (ledger.learned_steps - batch.steps) // every:
        _add_member(league, ledger)
    while len(league.members) > settings.size:
        remove(league, _most_crowded(league.members).version)
    _rate(league)
    played = sum(batch.games.values(), Record())
    points = {"league/points": played.points / played.games} if played.games else {}
    return {"league/rating": league.latest.rating or 0.0, "league/members": len(league.members), **points}


def remove(league: League, version: int) -> None:
    name = member_name(version)
    league.members = [member for member in league.members if member.name != name]
    league.payoffs.pop(name, None)
    for row in league.payoffs.values():
        row.pop(name, None)


def needed_snapshots(ledger: Ledger) -> set[str | None]:
    """Return the snapshots of the members, and of any opponent that an open batch is still to play."""
    if ledger.league is None:
        return set()
    drawn = {each.snapshot for batch in ledger.batches if batch.orders for each in batch.orders.opponents}
    return drawn | {member.snapshot for member in ledger.league.members}


def _add_member(league: League, ledger: Ledger) -> None:
    name, version = member_name(ledger.version), ledger.version
    where = {"version": version, "env_steps": ledger.learned_steps, "snapshot": ledger.snapshots[version]}
    league.members.append(Member.model_validate({"name": name, "games": league.latest.games, **where}))
    league.payoffs[name], league.latest = league.payoffs.pop(LATEST, {}), Player(name=LATEST)


def _most_crowded(members: list[Member]) -> Member:
    """Return the member whose removal leaves the smallest gap in time. The first and the newest always stay."""
    gaps = [later.env_steps - earlier.env_steps for earlier, later in zip(members, members[2:], strict=False)]
    return members[1 + gaps.index(min(gaps))]


def _rate(league: League) -> None:
    """Rate all players. Neighbours in time count as having met, so a member without games is rated like them."""
    pairs = {(player, other): games for player, row in league.payoffs.items() for other, games in row.items()}
    line = [player.name for player in (*league.members, league.latest)]
    pairs = {(later, earlier): Record() for earlier, later in pairwise(line)} | pairs
    names = list(dict.fromkeys([*line, *(other for _, other in pairs)]))
    ratings = fit_ratings(names, [(*pair, games) for pair, games in pairs.items()])
    for player in (*league.members, league.latest, *league.opponents):
        player.rating = ratings.get(player.name)
