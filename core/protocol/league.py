"""A league's standings, as the ledger keeps them and as `league.json` shows them."""

from pydantic import BaseModel, Field

from muster.core.protocol.messages import Record


class Player(BaseModel):
    name: str
    games: int = 0
    """The player's games: those in the payoffs, and those against members that have since left."""
    rating: float | None = None
    """The Elo rating, with the pool's first member at 0. None for a fixed opponent that has yet to be played."""


class Member(Player):
    version: int
    env_steps: int
    snapshot: str
    """The snapshot's path, relative to the run folder."""


class League(BaseModel):
    latest: Player
    """The policy in training, since the newest member joined."""
    members: list[Member] = Field(default_factory=list)
    """The pool, oldest first."""
    opponents: list[Player] = Field(default_factory=list)
    """The fixed opponents, from the config."""
    payoffs: dict[str, dict[str, Record]] = Field(default_factory=dict)
    """The results by player and opponent. A member's are the policy's games since the member before it."""
    games: int = 0
    """The number of games that were learned from, self-play included."""
