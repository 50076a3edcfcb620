"""A league's standings, as the ledger keeps them and as `league.json` shows them."""

from pydantic import BaseModel, Field

from muster.core.protocol.messages import Record


class Player(BaseModel):
    name: str
    games: int = 0
    """Those in the payoffs, and those against members that have left since."""
    rating: float | None = None
    """On the Elo scale, with the pool's first member at 0. None for a fixed opponent that has yet to be played."""


class Member(Player):
    version: int
    env_steps: int
    snapshot: str
    """Relative to the run folder."""


class League(BaseModel):
    latest: Player
    """The policy in training, since the newest member joined."""
    members: list[Member] = Field(default_factory=list)
    """The pool, oldest first."""
    opponents: list[Player] = Field(default_factory=list)
    """The fixed ones."""
    payoffs: dict[str, dict[str, Record]] = Field(default_factory=dict)
    """By player and opponent. A member's own games are those that the policy played since the member before it."""
    games: int = 0
    """All that were learned from, self-play included."""
