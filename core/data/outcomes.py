"""What a collector sends for a batch of episodes: how each went, and nothing of its steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from muster.core.data.archive import Array, Format

_FORMAT = Format("outcomes", 1)

Statistics = dict[str, list[Array]]
"""The count, mean and variance of each observation part that is normalized."""


@dataclass(frozen=True)
class Outcomes:
    number: Array
    """[episodes]: each one's place in its batch."""
    seed: Array
    """[episodes]"""
    total_reward: Array
    """[episodes]"""
    statistics: list[Statistics]

    @classmethod
    def join(cls, parts: Sequence["Outcomes"]) -> "Outcomes":
        """Join outcomes into one, sorted by episode number."""
        parts = sorted(parts, key=lambda part: int(part.number[0]))
        number, seed, total_reward = (
            np.concatenate([getattr(part, name) for part in parts]) for name in ("number", "seed", "total_reward")
        )
        sorting = number.argsort()
        return cls(
            number[sorting], seed[sorting], total_reward[sorting], [s for part in parts for s in part.statistics]
        )

    def to_bytes(self) -> bytes:
        return _FORMAT.dump(self.to_tree())

    @classmethod
    def from_bytes(cls, data: bytes, name: object = "the outcomes") -> "Outcomes":
        return cls.from_tree(_FORMAT.load(data, name))

    def to_tree(self) -> dict[str, Any]:
        return vars(self)

    @classmethod
    def from_tree(cls, tree: dict[str, Any]) -> "Outcomes":
        return cls(**tree)
