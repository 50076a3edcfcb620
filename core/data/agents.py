"""How the steps of an env with several agents travel: from the env to its collector, and on to the learner."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from muster.core.data.archive import Array, Format
from muster.core.data.fragment import Fragment
from muster.core.data.outcomes import Outcomes
from muster.core.data.spaces import STATE, UNNAMED

ACTS, FIRST, CLOSES, TERMINATED, TRUNCATED = (1 << bit for bit in range(5))
"""An agent's flags: it is to act, its life begins, its last action's step is complete, and its life ends."""

_FORMAT = Format("group fragments", 3, upgrades={1: lambda tree: tree | {"states": None}, 2: dict})


def part_name(group: str, part: str) -> str:
    return f"{group}/{part}"


def matches(agent: str, pattern: str) -> bool:
    return agent == pattern or fnmatchcase(agent, pattern)


@dataclass(frozen=True)
class GroupFragments:
    """What some env steps gave each group: its `Fragment` or its `Outcomes`. In a game of turns, that may be nothing.

    The file of one unnamed group is that group's own.
    """

    steps: int
    """The number of env steps. 0 for a file of one group's outcomes, which does not store it."""
    groups: Mapping[str, Any]

    @property
    def agent_steps(self) -> int:
        return sum(fragment.steps for fragment in self.groups.values())

    def to_bytes(self) -> bytes:
        """Serialize the fragments. A central critic's states, one object for each env step, are each stored once."""
        if UNNAMED in self.groups:
            return bytes(self.groups[UNNAMED].to_bytes())
        groups = {}
        states: dict[int, tuple[int, Array]] = {}
        for name, own in self.groups.items():
            if isinstance(own, Fragment) and STATE in own.observation:
                places = [states.setdefault(id(each), (len(states), each))[0] for each in own.observation[STATE]]
                own = replace(own, observation=own.observation | {STATE: np.array(places)})
            groups[name] = own.to_tree()
        table = np.stack([state for _, state in states.values()]) if states else None
        return _FORMAT.dump({"steps": self.steps, "groups": groups, "states": table})

    @classmethod
    def from_bytes(
        cls,
        data: bytes,
        name: object = "the fragments",
        kind: type[Fragment] | type[Outcomes] = Fragment,
        *,
        has_groups: bool = True,
    ) -> "GroupFragments":
        if not has_groups:
            own = kind.from_bytes(data, name)
            return cls(getattr(own, "steps", 0), {UNNAMED: own})
        tree = _FORMAT.load(data, name)
        if tree["states"] is not None:
            for own in tree["groups"].values():
                own["observation"][STATE] = tree["states"][own["observation"][STATE]]
        return cls(tree["steps"], {group: kind.from_tree(own) for group, own in tree["groups"].items()})
